"""The model that scores has learned the held-out rows, and the rows that a later day looks up."""

import shutil
from contextlib import suppress

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.torch import load_file

import dlrm
from dlrm.checkpoint import RunFolder
from tests.data.logs import click_frame
from tests.runs import clicks, logged, train

TIMES = pd.date_range("2024-01-01", periods=6000, freq="7min")


def with_new_items(seed, times, is_new):
    """Items 50 to 55 sway the label as much as the others do."""
    log, random = click_frame(len(times), seed), np.random.default_rng(seed)
    item = log.item_id.mask(is_new, 50 + log.item_id % 6)
    clicked = random.logistic(size=len(log)) < 3 * np.cos(2 * item)
    return log.assign(item_id=item, time=times, y=clicked * 1)


def final_state(run):
    folder = RunFolder(run).best().path
    assert folder.name.startswith("final-")
    return [load_file(path) for path in sorted(folder.glob("*.safetensors"))]


def test_the_newest_rows_reach_the_model_but_not_its_metrics(tmp_path):
    log = with_new_items(0, TIMES, np.arange(6000) >= 5500)
    later = with_new_items(1, TIMES[-2000:] + pd.Timedelta("10D"), np.ones(2000, bool))
    run = dlrm.train(train=log, label="y", out=tmp_path / "run")
    assert dlrm.load(run).evaluate(later)["auc"] > 0.85
    chosen = dlrm.load(RunFolder(run.path).checkpoint_path(run.best_step))
    assert run.metrics == pytest.approx(chosen.evaluate(log[5400:]), 1e-4)
    assert (
        run.metrics["auc"] == max(logged(run, "valid"), key=lambda m: -m["log_loss"])["auc"] < 0.7
    )

    given = dlrm.train(train=log[:5400], valid=log[5400:], label="y", out=tmp_path / "given")
    assert dlrm.load(given).evaluate(later)["auc"] < 0.6


def test_they_reach_it_after_a_schedule_that_is_spent(tmp_path):
    log = with_new_items(0, TIMES, np.arange(6000) >= 5500)
    run = dlrm.train(
        train=log, label="y", out=tmp_path, epochs=1, set={"optimizer.decay_steps": 50}
    )
    assert dlrm.load(run).evaluate(log[5500:])["auc"] > 0.8


def test_the_rows_that_a_later_day_looks_up_are_trained(tmp_path):
    log = click_frame(4000).assign(time=pd.date_range("2024-01-01", periods=4000, freq="1min"))

    def accumulators(rate):
        keys = {"training.unknown_rate": rate, "optimizer.table_prior": 0}
        run = dlrm.train(train=log, label="y", out=tmp_path / str(rate), epochs=1, set=keys)
        sums = final_state(run.path)[0]
        rows = {"user_id": [1], "time:day": [1], "time:weekday": [4, 5, 6, 7]}
        return torch.cat([sums[f"sum/tables/{name}"][own].sum(1) for name, own in rows.items()])

    assert accumulators(0.01).all() and not accumulators(0).any()


@pytest.mark.parametrize("damage", [shutil.rmtree, lambda f: (f / "weights.safetensors").unlink()])
def test_a_rerun_makes_the_same_final_model(log, trained, tmp_path, damage, caplog):
    run = shutil.copytree(trained, tmp_path / "run")
    damage(RunFolder(run).best().path)
    with suppress(dlrm.DlrmError):
        dlrm.load(run)
        assert "has not finished" in caplog.text
    train(log, run, epochs=6)
    torch.testing.assert_close(final_state(run), final_state(trained), rtol=0, atol=0)


def test_a_continued_run_ends_with_an_unbroken_ones_final_model(log, trained, tmp_path):
    for epochs in 1, 6:
        train(log, tmp_path, epochs=epochs)
    torch.testing.assert_close(final_state(tmp_path), final_state(trained), rtol=0, atol=0)
    assert len(list(tmp_path.glob("checkpoints/final-*"))) == 1


def test_the_final_model_is_the_same_when_sharded(tmp_path):
    rows = clicks(users=range(300))
    keys = {"optimizer.name": "sgd", "data.min_count": 2, "data.max_ids": 150}
    alone = train(rows, tmp_path / "alone", keys)
    keys |= {"tables.placement": "sharded", "tables.shard_above_rows": 10}
    sharded = train(rows, tmp_path / "sharded", keys, devices=2)
    torch.testing.assert_close(
        final_state(sharded.path), final_state(alone.path), rtol=0, atol=1e-5
    )


def test_an_id_that_takes_anothers_row_starts_as_an_unknown_one(tmp_path):
    old = train(clicks(), tmp_path / "old", {"data.max_ids": 30, "optimizer.average": False})
    today, still = clicks(seed=1, users=range(100, 110)), {"optimizer.lr": 1e-9}
    new = dlrm.load(dlrm.train(train=today, init_from=old, out=tmp_path / "new", set=still))
    known = new.encoder.table_ids("user")["id"].to_pylist()
    assert len(known) == 30 and {f"u{n}" for n in range(100, 110)} < set(known)
    np.testing.assert_allclose(new.predict(today), dlrm.load(old).predict(today), atol=1e-5)


def test_a_new_day_records_what_it_inherits_and_takes_what_is_stated(log, tmp_path):
    old = train(log, tmp_path / "old", {"data.negative_rate": 0.2})
    for rate, keys in (0.2, {}), (1, {"data.negative_rate": 1}):
        job = {"train": clicks(seed=1), "init_from": old, "out": tmp_path / str(rate), "set": keys}
        dlrm.train(**job, max_steps=2)
        model = dlrm.load(dlrm.train(job["out"] / "config.yaml", max_steps=3))
        assert model.encoder.settings.negative_rate == model.model.config.data.negative_rate == rate


def test_learning_the_same_rows_again_takes_one_epoch_and_claims_no_metrics(log, trained, tmp_path):
    run = dlrm.train(train=log, init_from=trained, out=tmp_path, batch_size=100)
    assert (run.steps, run.metrics) == (6, {}) and len(dlrm.load(run).predict(log)) == 600
