import json
import re

import pyarrow as pa
import pytest
import torch
import yaml
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import dlrm
from dlrm import DlrmError
from tests.runs import assert_same_state, checkpoints, clicks, last_state, logged, train


def test_the_planted_signal_is_learned(trained):
    assert dlrm.load(trained).evaluate(clicks(2000, seed=1))["auc"] > 0.8


def test_the_saved_config_holds_what_was_inferred_and_reruns_the_job(trained, tmp_path):
    saved = yaml.safe_load((trained / "config.yaml").read_text())["data"]
    assert (saved["categorical"], saved["numeric"]) == (["user", "item"], ["price"])
    assert saved["lists"] == ["tags"]
    assert_same_state(dlrm.train(trained / "config.yaml", out=tmp_path / "again"), trained)


def test_another_seed_gives_another_model(log, trained, tmp_path):
    other = train(log, tmp_path, epochs=6, seed=1)
    name = "weights/top/fc1/weight"
    assert not torch.allclose(last_state(other)[name], last_state(trained)[name], atol=0.01)


def test_curves_reach_tensorboard_and_the_metrics_file(trained):
    board = EventAccumulator(str(trained / "tensorboard"), {"scalars": 0}).Reload()
    for split, name in ("train", "loss"), ("valid", "auc"):
        points = {event.step: event.value for event in board.Scalars(f"{split}/{name}")}
        assert points == pytest.approx(
            {line["step"]: line[name] for line in logged(trained, split)}
        )
    assert {"valid/precision_recall", "settings/text_summary"} <= set(board.Tags()["tensors"])


def test_early_stopping_keeps_the_best_checkpoint_and_the_last(log, tmp_path):
    noise = clicks(300, seed=2)
    flipped = noise.set_column(4, "click", pa.array(1 - noise["click"].to_numpy()))
    settings = {"training.patience": 3, "training.valid_every_steps": 10, "checkpoint.keep": 1}
    run = train(log, tmp_path, settings, valid=flipped, epochs=50)
    best = min(logged(run, "valid"), key=lambda line: line["log_loss"])
    assert (run.best_step, run.steps) == (best["step"], best["step"] + 30)
    assert [int(path.name[5:]) for path in checkpoints(run)] == [run.best_step, run.steps]
    assert dlrm.load(run).evaluate(flipped)["log_loss"] == pytest.approx(best["log_loss"], 1e-5)


def test_validation_comes_four_times_an_epoch_and_at_each_end(log, tmp_path):
    run = train(log, tmp_path, batch_size=6)
    assert [line["step"] for line in logged(run, "valid")] == [23, 45, 68, 90, 113, 135, 158, 180]


def test_a_checkpoint_is_also_taken_on_a_timer(log, tmp_path):
    run = train(
        log, tmp_path, {"checkpoint.every_minutes": 1e-9, "checkpoint.keep": 9}, max_steps=4
    )
    assert len(checkpoints(run)) == 4


@pytest.mark.parametrize("columns", [["price"], ["user"], ["tags"], ["user", "item"]], ids="+".join)
@pytest.mark.parametrize("interaction", ["dot", "cat", "cross"])
def test_any_schema_trains_and_scores(tmp_path, columns, interaction):
    rows = clicks().select([*columns, "click"])
    settings = {"model.interaction": interaction, "data.numeric_buckets": 0}
    scores = dlrm.load(train(rows, tmp_path, settings, max_steps=5)).predict(rows)
    assert len(scores) == len(rows) and 0 < scores.min() < scores.max() < 1


def test_divergence_names_the_layer_and_reaches_no_checkpoint(log, tmp_path):
    settings = {"optimizer.name": "sgd", "optimizer.lr": 1e9, "checkpoint.every_steps": 1}
    with pytest.raises(
        DlrmError, match=r"diverged at step \d+: .*(top|bottom|interaction)"
    ) as error:
        train(log, tmp_path, settings)
    step = int(re.search(r"step (\d+)", str(error.value))[1])
    assert int(checkpoints(tmp_path)[-1].name[5:]) == step - 1
    assert all(value.isfinite().all() for value in last_state(tmp_path).values())


def test_the_profile_shows_each_devices_scoped_layers(log, tmp_path):
    train(log, tmp_path, {"training.profile": True}, devices=2, max_steps=12)
    for rank in 0, 1:
        trace = json.loads((tmp_path / f"profile/rank-{rank}.json").read_text())
        names = {event["name"] for event in trace["traceEvents"]}
        assert {f"cpu_{rank}/{name}" for name in ("tables", "bottom/fc1", "top/fc2")} <= names


def test_a_model_too_large_for_memory_is_refused_before_it_is_allocated(log, tmp_path):
    with pytest.raises(DlrmError, match=r"largest tables are user"):
        huge = {"data.hash_rows": 2_000_000_000, "model.dim": 1024}
        dlrm.train(train=log, label="click", out=tmp_path, set=huge)


def test_missing_gpus_are_an_error(log, tmp_path):
    devices = torch.cuda.device_count() + 1
    with pytest.raises(DlrmError, match=rf"{devices} GPU\(s\) asked for"):
        train(log, tmp_path, device="cuda", devices=devices)
