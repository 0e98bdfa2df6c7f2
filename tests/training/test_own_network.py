"""`--model`: a user's network gets all that the built-in one does."""

import json
import os
import shutil
import subprocess
import sys

import numpy as np
import onnxruntime
import pytest
import torch

import dlrm
from dlrm import DlrmError
from dlrm.memory import report
from tests import runs
from tests.inference.test_export import onnx_inputs
from tests.networks import Awkward, Branching, Flat, Inheriting, Normalized, Replayed
from tests.runs import (
    assert_same_state,
    checkpoints,
    clicks,
    last_state,
    logged,
    run_here,
    wait_until,
)

OWN = {"model.bottom": [64], "model.top": [128, 64]}
"""Puts the built-in network's keys back to their defaults."""
AWKWARD = OWN | {"model.options.dropout": 0.3, "optimizer.name": "adamw", "optimizer.lr": 0.01}
FLAG = "--model", "tests.networks:Awkward"


@pytest.fixture(scope="module")
def awkward(log, tmp_path_factory):
    folder = tmp_path_factory.mktemp("awkward") / "run"
    return runs.train(log, folder, AWKWARD, model=Awkward, devices=2, epochs=6).path


def test_two_processes_that_are_killed_resume_to_the_same_bits(awkward, log, tmp_path):
    shutil.copy(runs.ROOT / "tests/networks.py", tmp_path / "mine.py")
    settings, run = AWKWARD | {"checkpoint.every_steps": 5}, tmp_path / "run"
    flags = "--model", "mine:Awkward", "--devices", 2, "--epochs", 6
    arguments = runs.train_arguments(log, run, settings, *flags)
    # -P keeps the working directory off the path, as it is for the installed command.
    command = [sys.executable, "-P", *runs.command(*arguments)[1:]]
    with subprocess.Popen(command, cwd=tmp_path) as job:
        wait_until(lambda: checkpoints(run) or job.poll() is not None)
        ranks = runs.children(job.pid)
        job.kill()
    wait_until(lambda: not any(map(runs.is_alive, ranks)))
    assert "resuming from step" in runs.succeeds(*arguments, cwd=tmp_path).stderr
    assert_same_state(run, awkward)


def test_its_whole_state_is_saved_and_only_what_should_change_does(awkward):
    model = dlrm.load(awkward, model=Awkward).model
    torch.manual_seed(0)
    start, state = Awkward(model.spec).state_dict(), last_state(awkward)
    saved = {name: state[f"weights/{name.replace('.', '/')}"] for name in start}
    unchanged = {name for name in start if torch.allclose(start[name], saved[name])}
    assert unchanged == {"frozen", "mask", "skipped.weight", "skipped.bias"}
    assert saved["steps"] == 6 * 17


def test_validation_predict_and_onnx_agree(awkward, log, tmp_path):
    run = runs.train(
        log,
        tmp_path / "new",
        AWKWARD,
        model=Awkward,
        valid=clicks(50, 1),
        init_from=awkward,
        max_steps=2,
    )
    model, rows = dlrm.load(run, model=Awkward), clicks(50, 1)
    metrics = model.evaluate(rows)
    assert metrics == pytest.approx(run.metrics, abs=1e-5) and metrics["auc"] > 0.75

    out, rows = tmp_path / "scores.csv", clicks().to_pylist()
    sharded = "--devices=2", "--device=cpu", "--set=tables.placement=sharded"
    assert run_here("predict", run.path, log, "--out", out, *FLAG, *sharded) == 0
    np.testing.assert_allclose(np.loadtxt(out, skiprows=1), model.predict(rows), atol=1e-5)
    assert run_here("export", run.path, "--out", tmp_path / "export", *FLAG) == 0
    session = onnxruntime.InferenceSession(tmp_path / "export/model.onnx")
    for some in rows, rows[:1]:
        (served,) = session.run(None, onnx_inputs(model, some))
        np.testing.assert_allclose(served, model.predict(some), atol=1e-5)


def test_the_memory_report_and_the_benchmark_cover_its_layers(awkward, capsys):
    model = dlrm.load(awkward, model=Awkward).model
    found = report(model.shape, model.config, model=Awkward)
    layers = {layer.name: layer.training for layer in found.layers}
    assert sum(layer.parameters for layer in layers.values()) == sum(
        parameter.nbytes for parameter in model.parameters()
    )
    assert (
        layers["attention"].activations_per_sample > 0 == layers["skipped"].activations_per_sample
    )
    assert layers["head"].optimizer_state == 3 * layers["head"].parameters
    assert run_here("memory", awkward, *FLAG) == 0
    assert "attention/out_proj" in capsys.readouterr().out
    assert (
        run_here(
            "bench", awkward, *FLAG, "--devices=1", "--seconds=0.01", "--against=pytorch", "--json"
        )
        == 0
    )
    assert [row["system"] for row in json.loads(capsys.readouterr().out)] == ["dlrm", "pytorch"] * 2


def test_batch_norm_trains_on_shares_of_one_sample_or_none(log, tmp_path):
    # 540 rows leave a last batch of one.
    job = {"model": Normalized, "devices": 2, "batch_size": 49, "epochs": 4}
    sharded = {"tables.placement": "sharded", "tables.shard_above_rows": 10}
    run = runs.train(log, tmp_path, OWN | sharded, **job)
    assert last_state(run)["weights/layers/1/num_batches_tracked"] >= 4 * 11
    assert dlrm.load(run, model=Normalized).evaluate(clicks(1000, 1))["auc"] > 0.75


def test_bf16_comes_by_autocast(log, tmp_path):
    settings = AWKWARD | {"kernels": "reference"}
    exact, rounded = (
        runs.train(
            log,
            tmp_path / name,
            settings | {"training.precision": name},
            model=Awkward,
            max_steps=5,
        )
        for name in ("fp32", "bf16")
    )
    assert 0 < abs(logged(exact, "train")[0]["loss"] - logged(rounded, "train")[0]["loss"]) < 0.01


def test_replay_is_for_classes_that_ask_and_changes_no_bit(log, tmp_path):
    calls = {}
    for name, model, replay in (
        ("on", Replayed, True),
        ("off", Replayed, False),
        ("sub", Inheriting, True),
    ):
        Replayed.calls = 0
        runs.train(log, tmp_path / name, OWN | {"replay": replay}, model=model, epochs=1)
        calls[name] = Replayed.calls
    assert calls["on"] < 10 < 17 < calls["off"] == calls["sub"]
    assert_same_state(tmp_path / "on", tmp_path / "off")


def test_opening_a_run_imports_nothing_that_it_names(log, tmp_path, monkeypatch):
    (tmp_path / "planted.py").write_text("open('imported', 'w')")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    run = runs.train(log, "run", OWN, model=type("planted:Net", (Normalized,), {}), max_steps=1)
    for attempt in (
        lambda: dlrm.load(run),
        lambda: dlrm.train("run/config.yaml", out="again"),
        lambda: dlrm.train(train=log, init_from=run, out="next"),
        lambda: runs.train(log, "run", OWN),
    ):
        with pytest.raises(DlrmError, match="never imports code: name it with --model"):
            attempt()
    for command in ["memory"], ["bench"], ["export", "--out=x"], ["evaluate", log]:
        assert "never imports" in run_here(command[0], "run", *command[1:])
    assert not os.path.lexists("imported")


def test_a_network_that_reads_its_values_trains_but_its_export_is_refused(log, tmp_path):
    run, out = runs.train(log, tmp_path / "run", OWN, model=Branching, max_steps=5), tmp_path / "x"
    message = run_here("export", run.path, "--out", out, "--model=tests.networks:Branching")
    assert "cannot export Branching to ONNX" in message and not out.exists()


def test_mistakes_are_named(awkward, trained, log, tmp_path):
    class Local(Normalized):
        pass

    for number, (settings, flags, message) in enumerate(
        [
            (OWN, {"model": Flat}, r"must return logits \[samples, outputs\]"),
            (OWN, {"model": Local, "devices": 2}, "move it to a module of its own"),
            (OWN, {"model": "tests.networks:Absent"}, "could not import"),
            (OWN, {"model": "tests.networks"}, "package.module:Class"),
            (OWN, {"model": torch.nn.ReLU()}, "subclass of torch.nn.Module"),
            (OWN | {"model.options.hiden": 3}, {"model": Normalized}, "hiden"),
            ({}, {"model": Normalized}, "model.bottom has no effect beside --model"),
        ]
    ):
        with pytest.raises(DlrmError, match=message):
            runs.train(log, tmp_path / str(number), settings, **flags)
    for run, model, message in [
        (awkward, Normalized, "the class Awkward, not Normalized"),
        (trained, Normalized, "has the built-in network"),
        (
            awkward,
            type(
                "Awkward",
                (Flat,),
                {"__init__": lambda self, spec, dropout: Flat.__init__(self, spec)},
            ),
            "does not fit the model: layers/0/weight is missing in the file",
        ),
    ]:
        with pytest.raises(DlrmError, match=message):
            dlrm.load(run, model=model)
