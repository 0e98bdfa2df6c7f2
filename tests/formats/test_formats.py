"""What each released format stored must go on working. Never remake the folders beside this file.

Each `vN` holds a log, a store prepared from it, a run of three steps from that store, and the
run's scores for the log.
"""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import dlrm
from dlrm.checkpoint import RunFolder, migrations
from dlrm.config import model as model_config
from dlrm.data import Store
from tests.runs import assert_same_state

HERE = Path(__file__).parent


@pytest.fixture(params=sorted(path.name for path in HERE.glob("v*")))
def kept(request, tmp_path):
    return shutil.copytree(HERE / request.param, tmp_path / "kept")


def test_an_old_run_gives_its_old_scores(kept):
    expected = np.loadtxt(kept / "scores.csv", skiprows=1)
    np.testing.assert_allclose(
        dlrm.load(kept / "run").predict(kept / "log.csv"), expected, atol=1e-5
    )


def test_an_old_run_resumes_on_its_old_store(kept, caplog):
    with caplog.at_level("INFO", "dlrm"):
        run = dlrm.train(kept / "run/config.yaml", train=kept / "store", max_steps=5)
    assert run.steps == 5 and "resuming from step 3" in caplog.text


def test_an_old_run_starts_a_new_day(kept):
    run = dlrm.train(train=kept / "log.csv", init_from=kept / "run", out=kept / "new", max_steps=1)
    assert dlrm.load(run).encoder.extends(dlrm.load(kept / "run").encoder)


def test_an_old_runs_optimizer_state_is_restored(kept):
    before = RunFolder(kept / "run").newest().tensors("optimizer")
    sums = before.map([next(name for name in before.shapes if name.startswith("sum/tables/"))])
    name = next(iter(before.shapes))
    run = dlrm.train(kept / "run/config.yaml", train=kept / "store", max_steps=4)
    after = RunFolder(run.path).newest().tensors("optimizer").map([name])
    assert (after >= sums).all() and len(sums.unique()) > 1


def test_new_defaults_reach_neither_an_old_runs_command_nor_its_config(tmp_path, monkeypatch):
    kept = shutil.copytree(HERE / "v1", tmp_path / "kept")
    monkeypatch.setattr(model_config, "MAX_DOT_TABLES", 1)
    sizes = {"model.dim": 3, "model.bottom": [4], "model.top": [4]}
    for steps in 4, 5:
        dlrm.train(
            train=kept / "store", out=kept / "run", batch_size=16, max_steps=steps, set=sizes
        )
    assert dlrm.load(kept / "run").model.config.model.interaction == "dot"

    monkeypatch.setitem(migrations.FORMAT_1_SETTINGS, "replay", False)
    old = shutil.copytree(HERE / "v1/run", tmp_path / "old")
    again = dlrm.train(old / "config.yaml", train=kept / "store", out=tmp_path / "again")
    assert RunFolder(again.path).best().config().replay is False


def test_an_old_run_resumes_from_its_raw_log_as_from_its_store(kept):
    copy = shutil.copytree(kept / "run", kept / "copy")
    dlrm.train(kept / "run/config.yaml", train=kept / "store", max_steps=9)
    for steps in 6, 9:
        dlrm.train(copy / "config.yaml", train=kept / "log.csv", max_steps=steps)
    assert_same_state(copy, kept / "run")


def test_an_old_store_with_zeroed_bytes_is_refused(kept):
    path = kept / "store/train/ids.bin"
    path.write_bytes(bytes(40) + path.read_bytes()[40:])
    with pytest.raises(dlrm.DlrmError, match="damaged"):
        dlrm.train(kept / "run/config.yaml", train=kept / "store", max_steps=5)


def test_a_new_day_never_validates_on_rows_that_an_old_run_learned(kept):
    shutil.copytree(kept / "store", kept / "run/store")
    log = pd.read_csv(kept / "log.csv")
    today = pd.concat([log, log[:8].assign(price=log.price + 1000)]).sample(frac=1, random_state=0)
    run = dlrm.train(train=today, init_from=kept / "run", out=kept / "new", max_steps=1)
    valid = next(Store.open(run.path / "store").valid.batches(99))
    assert len(valid) == 6 and (valid.dense[:, 0] > 4).all()
