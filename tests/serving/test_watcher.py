import shutil
import weakref

import numpy as np
import pytest

import dlrm
from dlrm.checkpoint import RunFolder
from dlrm.serving.watcher import ModelWatcher
from tests.runs import checkpoints, clicks, train, wait_until

ROWS = clicks(20, seed=5)


@pytest.fixture
def run(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "run")


def test_files_overwritten_in_place_do_not_reach_the_served_model(run):
    watcher, weights = ModelWatcher(run, {}), RunFolder(run).best().path / "weights.safetensors"
    before, whole = watcher.predictor.predict(ROWS), weights.read_bytes()
    for content in whole[:-400] + bytes(400), b"":
        weights.write_bytes(content)
        watcher.refresh()
        assert "damaged" in watcher.problem and not watcher.swaps
        np.testing.assert_array_equal(watcher.predictor.predict(ROWS), before)
    weights.write_bytes(whole)
    watcher.refresh()
    assert watcher.problem is None and watcher.swaps == 1


def test_a_run_that_goes_on_training_is_followed_and_the_old_model_freed(log, tmp_path):
    run = train(log, tmp_path / "run", epochs=1).path
    watcher = ModelWatcher(run, {})
    old, before = weakref.ref(watcher.predictor.model), watcher.predictor.predict(ROWS)
    train(log, run, epochs=4)
    with watcher.watching():
        wait_until(lambda: old() is None, 20)
    np.testing.assert_array_equal(watcher.predictor.predict(ROWS), dlrm.load(run).predict(ROWS))
    assert (watcher.predictor.predict(ROWS) != before).any()


def test_other_checkpoints_cause_no_swap_and_a_lost_run_is_reported(run):
    watcher = ModelWatcher(run, {})
    (checkpoints(run)[-1] / "optimizer.safetensors").unlink()
    watcher.refresh()
    assert (watcher.swaps, watcher.problem) == (0, None)
    shutil.rmtree(run)
    watcher.refresh()
    assert "does not exist" in watcher.problem and len(watcher.predictor.predict(ROWS)) == 20
