import numpy as np
import pandas as pd
import pytest

from dlrm.data import generate, synthetic
from tests.data.logs import scanned


def test_every_format_holds_the_same_rows_and_needs_no_label(fit, tmp_path):
    paths = [tmp_path / n for n in ("log.csv", "day_0", "log.tsv.gz", "log.csv.zst", "log.parquet")]
    assert len({generate(path, 300, seed=4) for path in paths}) == 1
    stores = [fit(path, label=None) for path in paths]
    assert len({store.fingerprint for store in stores}) == 1
    assert [len(names) for names in stores[0].encoder.roles().values() if names] == [26, 13]
    assert stores[0].encoder.settings.numeric_transform == "criteo"
    unlabelled = tmp_path / "test.txt"
    unlabelled.write_text("".join(line[2:] for line in paths[1].read_text().splitlines(True)))
    assert scanned(stores[0].encoder, unlabelled) == scanned(stores[0].encoder, paths[0])


def test_criteos_format_is_known_under_a_title_and_with_a_trailing_tab(fit, write, tmp_path):
    generate(tmp_path / "day_0", 50)
    text = (tmp_path / "day_0").read_text()
    resaved = write("Day 0" + "\t" * 40 + "\n" + text.replace("\n", "\t\n"), "resaved")
    assert fit(resaved, label=None).fingerprint == fit(tmp_path / "day_0", label=None).fingerprint


def test_the_best_auc_is_that_of_the_true_probabilities(tmp_path):
    best = generate(tmp_path / "log.csv", 5000, seed=1)
    _, logits = synthetic._draw_rows(np.random.default_rng([1, 0]), 5000)
    clicked = pd.read_csv(tmp_path / "log.csv")["label"].to_numpy() == 1
    assert best == pytest.approx((logits[clicked, None] > logits[~clicked]).mean(), abs=1e-4)
    assert clicked.mean() == pytest.approx(np.mean(1 / (1 + np.exp(-logits))), abs=0.02)
    assert best > 0.78


def test_seeds_draw_other_rows_from_the_same_model(tmp_path):
    rates = []
    for seed in 0, 1:
        generate(tmp_path / "log.parquet", 40_000, seed, force=True)
        by_id = pd.read_parquet(tmp_path / "log.parquet").groupby("C6")["label"]
        rates.append(by_id.mean())
    assert 0.7 < rates[0].corr(rates[1]) < 1
