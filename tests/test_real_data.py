import numpy as np

import dlrm
from tests.runs import ROOT


def test_movielens_needs_only_a_file_and_a_label(shared, tmp_path):
    folder = shared / "data/movielens"
    run = dlrm.train(
        train=folder / "train.csv", label="liked", devices=2, device="cpu", out=tmp_path
    )
    metrics = dlrm.load(run).evaluate(folder / "test.csv")
    assert metrics["auc"] > 0.8 and metrics["rows"] == 20_168


def test_the_terabyte_recipe_trains_on_one_day_and_scores_another(shared, tmp_path):
    folder = shared / "data/criteo-terabyte"
    run = dlrm.train(ROOT / "configs/criteo-terabyte.yaml", train=folder / "day_0", out=tmp_path)
    scores = dlrm.load(run).predict(folder / "day_11")
    assert len(scores) == 3000 and np.all((scores > 0) & (scores < 0.5))


def test_a_history_tells_the_next_movie(shared, tmp_path):
    folder = shared / "data/movielens-next"
    flags = {"label": "label", "sequence": "history=item", "device": "cpu", "out": tmp_path}
    run = dlrm.train(train=folder / "train.parquet", **flags)
    assert dlrm.load(run).evaluate(folder / "test.parquet")["auc"] > 0.79
