import json
import os
import shutil

import pytest
import torch
from safetensors.torch import load_file

import dlrm
from dlrm import DlrmError
from dlrm.checkpoint import RunFolder
from dlrm.inference.export import export_run
from tests.runs import (
    assert_same_state,
    checkpoints,
    clicks,
    contents,
    last_state,
    logged,
    run_here,
    train,
    write_clicks,
)

EVERYTHING = {
    "model.interaction": "cross",
    "model.cross_rank": 4,
    "model.dropout": 0.2,
    "tables.pooling": "mean",
    "optimizer.name": "rowwise_adagrad",
    "optimizer.warmup_steps": 8,
    "optimizer.decay_steps": 60,
    "optimizer.table_weight_decay": 0.1,
}


@pytest.mark.parametrize(
    "settings",
    [
        {},
        EVERYTHING,
        {"optimizer.name": "sgd", "tables.dtype": "bf16"},
        {"optimizer.name": "adamw"},
    ],
    ids=["defaults", "everything", "bf16", "adamw"],
)
def test_a_run_continued_mid_epoch_and_in_later_epochs_equals_an_unbroken_one(
    log, tmp_path, settings
):
    unbroken = train(log, tmp_path / "unbroken", settings, epochs=3)
    for limits in {"max_steps": 5}, {"epochs": 1}, {"max_steps": 23}, {"epochs": 3}:
        continued = train(log, tmp_path / "continued", settings, **limits)
    assert_same_state(continued, unbroken)


def test_a_run_moves_between_device_counts_and_placements(log, tmp_path):
    settings = EVERYTHING | {"optimizer.name": "sgd", "tables.shard_above_rows": 10}
    alone = train(log, tmp_path / "alone", settings, max_steps=20)
    for devices, placement, steps in (3, "sharded", 7), (2, "replicated", 14), (2, "sharded", 20):
        placed = settings | {"tables.placement": placement}
        moved = train(log, tmp_path / "moved", placed, devices=devices, max_steps=steps)
    assert_same_state(moved, alone, tolerance=1e-5)
    assert logged(moved, "valid")[-1] == pytest.approx(logged(alone, "valid")[-1], abs=1e-3)


@pytest.mark.parametrize("optimizer", ["adagrad", "rowwise_adagrad"])
def test_sharded_optimizer_state_resumes_exactly(log, tmp_path, optimizer):
    settings = {"tables.placement": "sharded", "tables.shard_above_rows": 10}
    settings |= {"optimizer.name": optimizer, "tables.dtype": "bf16"}
    unbroken = train(log, tmp_path / "unbroken", settings, devices=2, max_steps=9)
    for steps in 4, 9:
        continued = train(log, tmp_path / "continued", settings, devices=2, max_steps=steps)
    assert_same_state(continued, unbroken)


def test_a_finished_run_says_so_and_changes_nothing(log, trained, caplog):
    before = contents(trained)
    with caplog.at_level("INFO", "dlrm"):
        train(log, trained, epochs=6)
    assert "is finished" in caplog.text
    assert contents(trained) == before


def test_raising_the_epochs_continues_a_run_that_stopped_early(log, tmp_path):
    settings = {"training.patience": 1, "training.valid_every_steps": 3}
    stopped = train(log, tmp_path, settings, epochs=40)
    assert stopped.steps == train(log, tmp_path, settings, epochs=40).steps < 40 * 17
    further = train(log, tmp_path, settings, epochs=41)
    assert stopped.steps < further.steps
    assert further.steps < train(log, tmp_path, settings, epochs=41, max_steps=600).steps


def test_max_steps_alone_is_not_cut_short_by_the_default_epochs(log, tmp_path):
    assert train(log, tmp_path, {"training.epochs": None}, max_steps=200).steps == 200


def test_a_moved_run_resumes_in_its_new_place(log, tmp_path):
    train(log, tmp_path / "old", max_steps=3)
    moved = (tmp_path / "old").rename(tmp_path / "moved")
    assert dlrm.train(moved / "config.yaml", max_steps=5).path == moved
    assert list(tmp_path.iterdir()) == [moved]


@pytest.mark.parametrize(
    ("key", "value"),
    [("optimizer.lr", 0.5), ("seed", 3), ("data.min_count", 2), ("data.ignore", ["item"])],
)
def test_other_settings_are_refused_and_nothing_changes(log, trained, key, value):
    before = contents(trained)
    with pytest.raises(DlrmError, match=f"other settings: .*{key}"):
        train(log, trained, {key: value}, epochs=7)
    assert contents(trained) == before


def test_other_data_is_refused_but_the_same_rows_in_another_file_are_not(tmp_path):
    log, run = write_clicks(tmp_path / "clicks.csv"), tmp_path / "run"
    train(log, run, max_steps=3)
    before, moved = contents(run), shutil.copy(log, tmp_path / "moved.csv")
    with pytest.raises(DlrmError, match="other data"):
        train(write_clicks(log, seed=1), run, max_steps=6)
    assert contents(run) == before
    assert train(moved, run, max_steps=6).steps == 6


def test_a_folder_that_is_not_a_run_is_left_alone(log, tmp_path):
    (tmp_path / "config.yaml").write_text("mine")
    with pytest.raises(DlrmError, match="not a run folder"):
        train(log, tmp_path)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_a_first_attempt_that_failed_does_not_block_the_corrected_one(log, tmp_path):
    with pytest.raises(DlrmError, match="clik"):
        dlrm.train(train=log, label="clik", out=tmp_path)
    assert train(log, tmp_path, max_steps=1).steps == 1


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[-20] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize(
    ("file", "damage"),
    [
        ("weights.safetensors", flip_a_bit),
        ("optimizer.safetensors", os.remove),
        ("checkpoint.json", lambda path: os.truncate(path, 30)),
    ],
)
def test_a_damaged_newest_checkpoint_is_reported_and_the_one_before_used(
    log, trained, tmp_path, caplog, file, damage
):
    train(log, tmp_path, {"checkpoint.every_steps": 10}, max_steps=30)
    damage(checkpoints(tmp_path)[-1] / file)
    resumed = train(log, tmp_path, epochs=6)
    assert f"is damaged: {file}" in caplog.text
    assert_same_state(resumed, trained)
    steps = [line["step"] for line in logged(resumed, "valid")]
    assert steps == [line["step"] for line in logged(trained, "valid")]


def test_a_damaged_best_checkpoint_never_scores_and_a_resume_replaces_it(log, tmp_path, caplog):
    settings = {"training.patience": 2, "training.valid_every_steps": 3}
    settings["training.learn_held_out"] = False
    run = train(log, tmp_path, settings, epochs=40)
    flip_a_bit(RunFolder(tmp_path).checkpoint_path(run.best_step) / "weights.safetensors")
    with pytest.raises(DlrmError, match=f"damaged.*name {checkpoints(run)[-1]}"):
        dlrm.load(run)
    assert train(log, tmp_path, settings, epochs=41).best_step > run.steps
    assert "no longer counts" in caplog.text and len(dlrm.load(run).predict(log)) == 600


def test_a_run_whose_checkpoints_are_all_damaged_is_not_started_over(log, tmp_path):
    train(log, tmp_path, max_steps=3)
    flip_a_bit(checkpoints(tmp_path)[0] / "weights.safetensors")
    with pytest.raises(DlrmError, match="no earlier one"):
        train(log, tmp_path)


@pytest.mark.parametrize("manifest", ["run.json", "checkpoints/*/checkpoint.json"])
def test_a_newer_format_is_refused(log, tmp_path, manifest):
    train(log, tmp_path, max_steps=1)
    path = next(tmp_path.glob(manifest))
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format": 99}))
    for attempt in lambda: dlrm.load(tmp_path), lambda: train(log, tmp_path):
        with pytest.raises(DlrmError, match="format 99, from a newer dlrm"):
            attempt()


def test_a_new_day_keeps_known_ids_rows_and_state_and_adds_rows_for_new_ones(trained, tmp_path):
    today = clicks(seed=5, users=range(100, 110))
    job = {"train": today, "out": tmp_path, "init_from": trained, "batch_size": 16}
    run = dlrm.train(**job, max_steps=5)
    before, after = RunFolder(trained).best(), RunFolder(run.path).best()
    old_ids, new_ids = (c.encoder().table_ids("user").to_pylist() for c in (before, after))
    assert new_ids[:30] == old_ids and len(new_ids) == 40
    assert after.encoder().scales == before.encoder().scales
    assert after.config().model == before.config().model

    for part, name, scale in ("weights", "tables/user", 1), ("optimizer", "sum/tables/user", 4):
        old = load_file(before.path / f"{part}.safetensors")[name]
        new = last_state(run)[f"{part}/{name}"]
        assert torch.equal(new[2:32], old[2:] * scale) and old[2:].all()
        assert new[32:].all()
    assert dlrm.train(**job, max_steps=8).steps == 8


def test_a_new_day_may_down_sample_differently_and_stay_calibrated(log, trained, tmp_path):
    barely = {"data.negative_rate": 0.2, "optimizer.lr": 1e-9, "data.min_count": 1}
    run = dlrm.train(train=log, out=tmp_path, init_from=trained, max_steps=1, set=barely)
    before, after = (dlrm.load(each).evaluate(log)["calibration"] for each in (trained, run))
    assert after == pytest.approx(before, abs=0.05)
    dlrm.train(run.path / "config.yaml", max_steps=2)
    resumed = dlrm.load(checkpoints(run)[-1]).evaluate(log)["calibration"]
    assert resumed == pytest.approx(after, abs=1e-3)


def test_a_new_day_cannot_change_the_models_shape(log, trained, tmp_path):
    with pytest.raises(DlrmError, match=r"model\.dim \(6 against 8\)"):
        train(log, tmp_path, {"model.dim": 8}, init_from=trained)


def test_a_flipped_bit_in_a_large_table_is_found_wherever_it_would_be_used(log, tmp_path):
    settings = {"data.overrides": {"user": {"hash_rows": 6_000_000}}, "optimizer.name": "sgd"}
    run = train(log, tmp_path / "run", settings, max_steps=1)
    with (RunFolder(run.path).best().path / "weights.safetensors").open("r+b") as file:
        file.seek(2**27 + 2**20)
        byte = file.read(1)[0]
        file.seek(-1, os.SEEK_CUR)
        file.write(bytes([byte ^ 1]))
    for attempt in (
        lambda: dlrm.load(run),
        lambda: export_run(run.path, tmp_path / "export"),
        lambda: dlrm.train(train=log, init_from=run, out=tmp_path / "next"),
    ):
        with pytest.raises(DlrmError, match="fails its checksum"):
            attempt()
    assert "fails its checksum" in run_here("evaluate", run.path, log)
    assert len(dlrm.load(run, verify=False).predict(log)) == 600


@pytest.mark.parametrize(("old", "new"), [(b"[12, 16]", b"[16, 12]"), (b"F32", b"I32")])
def test_shapes_and_dtypes_are_held_against_the_model(trained, tmp_path, old, new):
    path = shutil.copytree(checkpoints(trained)[-1], tmp_path / "copy") / "weights.safetensors"
    path.write_bytes(path.read_bytes().replace(old, new, 1))
    with pytest.raises(DlrmError, match="does not fit the model"):
        dlrm.load(path.parent, verify=False)
