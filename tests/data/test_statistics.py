"""Counts and click rates of ids are inputs, and never hold a row's own label."""

import json
import math

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
from sklearn.metrics import roc_auc_score

import dlrm
from dlrm.data import Encoder
from dlrm.data.store import counting
from dlrm.errors import DlrmError
from tests.data.logs import click_frame, scanned
from tests.data.test_encoder import documented_key

ROWS = 8000
RANDOM = np.random.default_rng(7)
NOISY = click_frame(ROWS).assign(noise_id=RANDOM.integers(1500, size=ROWS))
TIMES = pd.date_range("2024-01-01", periods=ROWS, freq="1min")
OF_NOISE = {"statistics": [["noise_id"], ["noise_id", "item_id"]], "valid": []}


def telling(samples, values=4):
    """How far from chance the statistics' best AUC is."""
    batch = next(samples.batches(len(samples)))
    return max(abs(roc_auc_score(batch.labels, each) - 0.5) for each in batch.dense.T[-values:])


@pytest.mark.parametrize(
    ("log", "keys"),
    [
        (NOISY, {}),
        (NOISY.assign(time=TIMES), {}),
        (NOISY.sort_values("y", kind="stable"), {}),
        (pd.concat([NOISY, NOISY]), {}),
        (NOISY.assign(time=TIMES).sample(frac=1, random_state=0), {"holdout": "time"}),
        (NOISY, {"holdout": "user", "user": "user_id"}),
        (NOISY, {"negative_rate": 0.5}),
    ],
    ids=["random", "in order", "by label", "twice", "by time", "by user", "sampled"],
)
def test_no_row_sees_its_own_label(fit, save, log, keys):
    store = fit(save(log), **OF_NOISE, **keys)
    assert telling(store.train) < 0.03 and max(telling(store.valid), telling(store.held_out)) < 0.06


@pytest.mark.parametrize("case", ["held out", "valid file", "alike", "past the budget"])
def test_no_row_sees_its_own_label_through_an_earlier_run(fit, save, monkeypatch, case):
    log = NOISY[["noise_id", "y"]] if case == "alike" else NOISY[["noise_id", "price", "y"]]
    base = fit(save(log[:6000]), valid=[], statistics=[["noise_id"]]).final_encoder
    valid = [str(save(log[7500:], "valid.csv"))] * (case == "valid file")
    if case == "past the budget":
        monkeypatch.setattr(counting, "BUDGET", 1000)
    store = fit(save(log[1000:7500], "next.csv"), valid=valid, base=base)
    assert telling(store.train, values=2) < 0.03


def test_a_column_of_noise_gains_nothing_on_held_out_rows(tmp_path):
    log = NOISY[["noise_id", "item_id"]].assign(y=RANDOM.random(ROWS) < 0.3)
    run = dlrm.train(
        train=log, label="y", out=tmp_path, set={"data.statistics": OF_NOISE["statistics"]}
    )
    assert abs(run.metrics["auc"] - 0.5) < 0.06 and run.metrics["normalized_entropy"] > 0.995


def test_ids_that_matter_are_chosen_alone_or_in_pairs(fit, save):
    shop, left, right = (RANDOM.integers(size, size=ROWS) for size in (3000, 40, 40))
    logit = RANDOM.normal(0, 2, 3000)[shop] + RANDOM.normal(0, 2, (40, 40))[left, right]
    log = NOISY[["noise_id"]].assign(shop_id=shop, a_id=left, b_id=right)
    store = fit(save(log.assign(y=RANDOM.logistic(size=ROWS) < logit)), statistics="auto")
    groups = store.encoder.settings.statistics
    assert groups[0] == ["shop_id"] and ["a_id", "b_id"] in groups and ["noise_id"] not in groups
    assert "a_id*b_id" in store.encoder.describe()


def counts_of(encoder, ids):
    keys = np.array([[documented_key(str(each)) for each in ids]], np.uint64)
    return np.expm1(encoder.statistics.values(keys)[0]).round().tolist()


def test_counts_carry_on_and_the_final_ones_hold_every_row(fit, save):
    days = [NOISY[["noise_id", "price", "y"]][start : start + 4000] for start in (0, 4000)]
    first = fit(save(days[0]), valid=[], statistics=[["noise_id"]])
    second = fit(save(days[1], "2.csv"), valid=[], base=first.final_encoder)
    seen = NOISY.noise_id.value_counts()
    assert sum(counts_of(first.encoder, seen.index)) == 3600
    assert counts_of(second.final_encoder, seen.index) == seen.tolist()


def test_only_the_ids_of_rows_that_come_again_lose_their_history(fit, save):
    log = NOISY[["noise_id", "price", "y"]].assign(price=np.arange(ROWS) / 8)
    first = fit(save(log[:4000]), valid=[], statistics=[["noise_id"]])
    second = fit(save(log[3900:], "2.csv"), valid=[], base=first.final_encoder)
    forgotten = (log.index < 3900) & log.noise_id.isin(log.noise_id[3900:4000])
    seen = log[~forgotten].noise_id.value_counts()
    assert counts_of(second.final_encoder, seen.index) == seen.tolist()


def test_past_the_budget_only_the_latest_rows_are_counted(fit, save, monkeypatch):
    monkeypatch.setattr(counting, "BUDGET", 4000)
    store = fit(save(NOISY.assign(time=TIMES)), **OF_NOISE)
    assert store.final_encoder.statistics.counts.counts[:, 0].sum() == 4000
    assert telling(store.train) < 0.03
    early = next(store.train.batches(50)).dense.tolist()
    assert early == [s[0] for s in scanned(store.encoder, NOISY.assign(time=TIMES)[:50])]


def test_only_unhashed_id_columns_are_counted(fit, save):
    with pytest.raises(DlrmError, match=r"data\.statistics.*'price'"):
        fit(save(NOISY), statistics=[["price"]])


def test_the_export_is_enough_to_compute_them_elsewhere(fit, save, tmp_path):
    store = fit(save(NOISY), **OF_NOISE)
    Encoder.load(store.path / "encoder").export(tmp_path / "open")
    export = json.loads((tmp_path / "open/encoder.json").read_text())
    about = export["statistics"]
    table = pq.read_table(tmp_path / "open" / about["counts"]).to_pylist()
    counts = {line["key"]: (line["rows"], line["clicks"]) for line in table}
    rows = NOISY[:20].assign(noise_id=[*NOISY.noise_id[:19], -1]).to_dict("records")
    for row, (dense, *_) in zip(rows, scanned(store.encoder, rows), strict=True):
        values, prior, rate = [], about["prior_rows"], about["click_rate"]
        for key, group in enumerate(about["groups"], 1):
            for name in group:
                key = (key * 0x9E3779B97F4A7C15 + documented_key(str(row[name]))) % 2**64
            seen, clicks = counts.get(key, (0, 0))
            odds = (clicks + prior * rate) / (seen - clicks + prior * (1 - rate))
            values += [math.log(1 + seen), math.log(odds)]
        scales = export["dense"][1:]
        scaled = [(v - s["center"]) / s["spread"] for v, s in zip(values, scales, strict=True)]
        assert dense[1:] == pytest.approx(np.clip(scaled, -10, 10), abs=1e-4)


def test_each_common_code_gets_a_bucket(tmp_path):
    code = RANDOM.integers(100, size=4000)
    run = dlrm.train(
        train={"n": code, "y": code % 2}, label="y", numeric=["n"], out=tmp_path, epochs=2
    )
    assert run.metrics["auc"] > 0.99
