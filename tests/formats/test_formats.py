"""What each released format stored must go on working. Never remake the folders beside this file.

Each `vN` holds a log, a store prepared from it, a run of three steps from that store, and the
run's scores for the log.
"""

import shutil
from pathlib import Path

import numpy as np
import pytest

import dlrm
from dlrm.formats import FORMAT

HERE = Path(__file__).parent


@pytest.fixture(params=range(1, FORMAT + 1))
def kept(request, tmp_path):
    return shutil.copytree(HERE / f"v{request.param}", tmp_path / "kept")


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
