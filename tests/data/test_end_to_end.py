"""Sequences, weighted lists, vectors and pretrained tables, from the log to the scores."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest

import dlrm
from dlrm.explain.explanation import explain
from dlrm.serving.limits import read_query
from dlrm.serving.monitoring import Monitor
from dlrm.serving.scoring import score_together
from dlrm.serving.watcher import ModelWatcher
from dlrm.sklearn import DLRMClassifier
from tests import runs

SETTINGS = {
    "data.overrides.tags.weights": "seconds",
    "data.overrides.user.dim": 3,
    "data.overrides.user.collisions": 2,
    "data.overrides.shop.freeze": True,
    "optimizer.lr": 0.1,
}


def ranking_log(rows=1500, seed=0, items=12):
    """The label follows the history's last id, the weight of the tag `a`, and `text[0]`."""
    random = np.random.default_rng(seed)
    histories = [random.integers(items, size=n) for n in random.integers(1, 4, rows)]
    seconds, text = random.random((rows, 2)) * 1e5, random.normal(size=(rows, 4))
    last = np.array([history[-1] % 2 for history in histories])
    logits = 3 * (last - 0.5) + 5 * (seconds[:, 0] / 1e5 - 0.5) + 1.5 * text[:, 0]
    return pd.DataFrame(
        {
            "user": random.choice(list("uvwxyz"), rows),
            "item": random.integers(items, size=rows),
            "shop": random.choice(["s1", "s2", "s3"], rows),
            "history": [history.tolist() for history in histories],
            "tags": [["a", "b"]] * rows,
            "seconds": seconds.tolist(),
            "text": text.tolist(),
            "click": (random.logistic(size=rows) < logits) * 1,
        }
    )


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Holds a finished run, whose file of vectors is gone."""
    folder = tmp_path_factory.mktemp("ranking")
    ranking_log().to_parquet(folder / "log.parquet")
    vectors = pd.DataFrame({"id": ["s1", "s2", "s9"], "embedding": list(np.eye(3, 5) / 2)})
    vectors.to_parquet(folder / "shops.parquet")
    assert not runs.run_here(*arguments(folder, folder / "log.parquet", folder / "run"))
    (folder / "shops.parquet").unlink()
    return folder


def arguments(folder, log, out):
    settings = SETTINGS | {"data.overrides.shop.vectors": folder / "shops.parquet"}
    return runs.train_arguments(log, out, settings, "--sequence", "history=item")


@pytest.fixture(scope="module")
def model(folder):
    return dlrm.load(folder / "run")


def test_each_kind_is_learned_and_explained_as_one_column(model):
    features = explain(model, ranking_log(seed=1), repeats=2).features
    assert {each.name for each in features if each.importance > 0.02} == {"history", "tags", "text"}
    assert len(features) == 6


def test_candidates_that_share_a_history_score_as_single_rows(folder, model, monkeypatch):
    row = ranking_log(5).iloc[0].to_dict() | {"history": [3, 99, 4]}
    shared = row | {name: [row[name]] for name in ("history", "tags", "seconds", "text")}
    singles = [row | {"item": item} for item in (1, 2, 3)]
    expected = model.predict(singles)
    assert len(set(expected)) == 3
    shapes, score = [], model.score
    monkeypatch.setattr(
        model, "score", lambda b, *rest: shapes.append(b.sequences[0].shape) or score(b, *rest)
    )
    np.testing.assert_allclose(model.predict(shared | {"item": [1, 2, 3]}), expected, atol=1e-6)
    requests = [shared | {"item": [1, 2, 3]}, singles[:2], singles[2:], row | {"item": [1, 2, 3]}]
    queries = [read_query(json.dumps({"rows": rows}, default=int).encode()) for rows in requests]
    *answers, flat = score_together(model, queries, Monitor(ModelWatcher(folder / "run", {})))
    served = np.concatenate([answer["probability"] for answer in answers])
    np.testing.assert_allclose(served, np.tile(expected, 2), atol=1e-6)
    assert "flat list" in str(flat) and shapes == [(1, 3), (1, 3), (3, 3)]


def test_a_run_resumes_on_a_copy_of_its_log_without_its_vectors(folder, tmp_path):
    log = shutil.copy(folder / "log.parquet", tmp_path)
    ends = []
    for name, train in ("same", folder / "log.parquet"), ("copy", log):
        out = shutil.copytree(folder / "run", tmp_path / name)
        assert not runs.run_here(*arguments(folder, train, out), "--epochs", 3)
        ends.append(out)
    runs.assert_same_state(*ends)
    assert runs.checkpoints(out)[-1].name > runs.checkpoints(folder / "run")[-1].name
    assert not runs.run_here("train", out / "config.yaml")
    changed = runs.run_here(*arguments(folder, log, out), "--set=data.overrides.user.dim=4")
    assert "other settings: data.overrides" in changed


def test_a_later_day_keeps_the_shapes_and_learns_new_items(folder, model, tmp_path):
    day = ranking_log(seed=2, items=14)
    run = dlrm.train(train=day, init_from=folder / "run", out=tmp_path / "run", epochs=1)
    before, after = (each.encoder.shape for each in (model, dlrm.load(run)))
    assert after.sequences == before.sequences and run.metrics["auc"] > 0.8
    grown = [
        (new.rows - old.rows, new[3:])
        for old, new in zip(*(s.tables for s in (before, after)), strict=True)
    ]
    assert grown == [(2 * (table.name == "item"), table[3:]) for table in before.tables]


def test_a_store_trains_with_another_width_than_it_was_prepared_with(folder, tmp_path):
    run = dlrm.train(
        train=folder / "run/store", out=tmp_path, max_steps=2, set={"data.overrides.user.dim": 5}
    )
    user = dlrm.load(run).encoder.shape.tables[0]
    assert (user.dim, user.collisions) == (5, 2)


def test_an_estimator_takes_them_too():
    frame = ranking_log(600)
    settings = runs.SMALL | {"data.overrides.tags.weights": "seconds"}
    estimator = DLRMClassifier(sequence="history=item", lr=0.1, settings=settings)
    features, clicks = frame.drop(columns="click"), frame.click
    assert estimator.fit(features, clicks).score(features, clicks) > 0.7
    shape = estimator.predictor_.encoder.shape
    assert (shape.dense, len(shape.sequences), shape.tables[-1].weighted) == (4, 1, True)
