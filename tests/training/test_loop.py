import json
import re
from contextlib import contextmanager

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
    settings = {"model.interaction": interaction, "data.numeric_buckets": 0, "model.bottom": []}
    scores = dlrm.load(train(rows, tmp_path, settings, max_steps=5)).predict(rows)
    assert len(scores) == len(rows) and 0 < scores.min() < scores.max() < 1


@pytest.mark.parametrize("rule", ["sgd", "adamw"])
def test_divergence_names_the_layer_and_reaches_no_checkpoint(log, tmp_path, rule):
    settings = {"optimizer.name": rule, "optimizer.lr": 1e9, "checkpoint.every_steps": 1}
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


@pytest.mark.parametrize("devices", [1, 2])
def test_a_callback_sees_each_validation_and_can_stop_the_run(log, tmp_path, devices):
    seen = {}

    def stop_at_the_second(step, metrics):
        seen[step] = metrics["log_loss"]
        return len(seen) == 2

    run = train(log, tmp_path, epochs=9, devices=devices, on_validation=stop_at_the_second)
    assert seen == {line["step"]: line["log_loss"] for line in logged(run, "valid")}
    assert run.steps == int(checkpoints(run)[-1].name[5:]) == 34
    with pytest.raises(ZeroDivisionError):
        train(log, tmp_path, epochs=9, devices=devices, on_validation=lambda *_: 1 / 0)
    assert train(log, tmp_path, epochs=4).steps == 68


@contextmanager
def float64_default():
    torch.set_default_dtype(torch.float64)
    try:
        yield
        assert torch.get_default_dtype() == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, float64_default])
def test_the_callers_torch_modes_change_nothing(log, trained, tmp_path, mode):
    random_state = torch.get_rng_state()
    with mode():
        run = train(log, tmp_path, epochs=6)
        scores = dlrm.load(run).predict(log), dlrm.load(run).predict(clicks().to_pylist())
    assert_same_state(run, trained)
    assert torch.equal(torch.get_rng_state(), random_state)
    for each in scores:
        torch.testing.assert_close(each, dlrm.load(trained).predict(log))


@pytest.mark.parametrize(
    ("key", "value", "others"),
    [
        ("tables.shard_above_rows", 5, {"tables.placement": "replicated"}),
        ("inputs.ids_per_bag", 3, {}),
        ("model.bottom", [8], {"data.ignore": ["price"]}),
        ("model.dropout", 0.1, {"model.bottom": [], "model.top": []}),
        ("model.options", {"hidden": 3}, {}),
    ],
)
def test_a_key_that_would_do_nothing_is_refused_unless_a_run_saved_it(
    log, tmp_path, monkeypatch, key, value, others
):
    settings = others | {key: value}
    with pytest.raises(DlrmError, match=f"{key} has no effect"):
        train(log, tmp_path / "refused", settings)
    with monkeypatch.context() as as_released:
        as_released.setattr("dlrm.training.setup.refuse_unused_keys", lambda *_, **__: None)
        train(log, tmp_path / "old", settings, max_steps=1)
    assert train(log, tmp_path / "old", settings, max_steps=2).steps == 2
    assert dlrm.train(tmp_path / "old/config.yaml", out=tmp_path / "again").steps == 2
