import fcntl
import json
import math
import os
import shutil
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest

from dlrm.config import load_config
from dlrm.data import Store, generate, helping_to_prepare, is_current, is_store, prepare
from dlrm.data.encode import history
from dlrm.data.schema import infer
from dlrm.data.store import spill
from dlrm.errors import DlrmError
from tests.data.logs import as_csv, click_frame, samples_of, scanned, shop_rows
from tests.runs import wait_until

PLAIN = {"numeric_transform": "none", "numeric": ["n"], "valid": []}


def numbered(count, time=lambda n: 1_700_000_000 + n * 7919 % 1000):
    return as_csv([[int(n % 5 == 0), n, time(n)] for n in range(count)], ["y", "n", "time"])


def numbers(samples):
    return next(samples.batches(len(samples))).dense[:, 0].int().tolist()


def test_a_seeded_tenth_is_held_out(fit, write):
    path = write(numbered(1000))
    first, again, other = (fit(path, **PLAIN, config={"seed": seed}) for seed in (0, 0, 1))
    assert len(first.valid) == 100
    assert sorted(numbers(first.train) + numbers(first.valid)) == list(range(1000))
    assert numbers(first.valid) == numbers(again.valid) != numbers(other.valid)
    assert 0.08 < first.valid.click_rate < 0.32


def test_a_log_in_time_order_holds_out_its_tail(fit, write):
    path = write(numbered(100, lambda n: 1_700_000_000 + n // 2))
    store = fit(path, **PLAIN, valid_fraction=0.2)
    assert numbers(store.valid) == list(range(80, 100))
    assert store.notes == [
        "validating on the last 20 of 100 rows, since the rows are in order of time"
    ]
    assert numbers(fit(path, **PLAIN, holdout="random").valid)[0] < 10


def test_the_offset_undoes_down_sampling_which_spares_validation(fit, write):
    store = fit(write(numbered(20_000)), **PLAIN, negative_rate=0.25)
    rate = store.train.click_rate
    corrected = math.log(rate / (1 - rate)) + store.encoder.logit_offset
    assert rate == pytest.approx(0.5, abs=0.02)
    assert corrected == pytest.approx(math.log(0.2 / 0.8), abs=0.06)
    assert len(store.valid) == 2000


def test_weights_reach_the_batches_and_may_be_absent_later(fit, write):
    store = fit(write("y,a,w\n1,x,0.5\n0,z,2\n"), weight="w")
    assert next(store.train.batches(2)).weights.tolist() == [0.5, 2]
    assert scanned(store.encoder, {"y": 1, "a": "x", "w": 3}, labelled=True)[0][3] == 3
    assert scanned(store.encoder, {"y": 1, "a": "x"}, labelled=True)[0][3] is None


def test_stated_table_sizes_are_met_exactly(fit, tmp_path):
    generate(tmp_path / "log.csv", 500)
    sizes = [1, 2, 3, *range(1000, 1023)]

    def sized(**inputs):
        return fit(tmp_path / "log.csv", label=None, config={"inputs": inputs})

    store = sized(dense=13, table_rows=sizes)
    ids = next(store.train.batches(500)).ids.numpy()
    assert [table.rows for table in store.encoder.shape.tables] == sizes
    assert ((ids >= 0) & (ids < sizes)).all()
    with pytest.raises(DlrmError, match="25 sizes, but the data has 26"):
        sized(table_rows=sizes[1:])
    with pytest.raises(DlrmError, match="dense is 12, but the data has 13"):
        sized(dense=12)


@pytest.fixture
def config(write):
    return load_config(None, {"data.train": str(write(as_csv(shop_rows()))), "data.label": "y"})


def test_a_store_is_reused_only_while_files_and_settings_stay(config, write, tmp_path):
    out = tmp_path / "store"
    first = prepare(config, out)
    written = (out / "store.json").stat().st_mtime_ns
    assert prepare(load_config(config, {"data": first.encoder.roles()}), out).notes == first.notes
    assert (out / "store.json").stat().st_mtime_ns == written
    assert not is_current(load_config(config, {"seed": 1}), out)
    assert not is_current(load_config(config, {"data.min_count": 2}), out)
    assert not is_current(config, out, first.encoder)
    before = (tmp_path / "log.csv").stat()
    path = write(as_csv(shop_rows()).replace("\n1,", "\n0,", 1))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert prepare(config, out).fingerprint != first.fingerprint


def test_a_copy_of_the_data_has_the_same_fingerprint(config, tmp_path):
    copy = shutil.copy(tmp_path / "log.csv", tmp_path / "copy.csv")
    elsewhere = prepare(load_config(config, {"data.train": str(copy)}), tmp_path / "other")
    assert elsewhere.fingerprint == prepare(config, tmp_path / "store").fingerprint


def test_a_store_serves_as_input_unless_settings_contradict_it(config, tmp_path):
    store = prepare(config, tmp_path / "store")
    given = load_config(config, {"data.train": str(store.path), "data.numeric": ["price"]})
    assert prepare(given, tmp_path / "unused").fingerprint == store.fingerprint
    assert not (tmp_path / "unused").exists()
    for key, value in {
        "data.label": "price",
        "data.ignore": ["city"],
        "data.min_count": 2,
        "inputs.table_rows": [5],
    }.items():
        with pytest.raises(DlrmError, match=key):
            prepare(load_config(given, {key: value}), tmp_path / "unused")


def test_a_folder_that_is_not_a_store_is_left_alone(config, write, tmp_path):
    path = write("mine", "folder/train")
    with pytest.raises(DlrmError, match="exists and is not a store"):
        prepare(config, path.parent)
    assert list(path.parent.iterdir()) == [path]


def test_a_second_job_in_the_same_folder_is_refused(config, write):
    with write("", "store/store.lock").open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        with pytest.raises(DlrmError, match="another job is preparing"):
            prepare(config, write("", "store/store.lock").parent)


def test_newer_and_damaged_stores_are_refused(config, tmp_path):
    out = prepare(config, tmp_path / "store").path
    os.truncate(out / "train" / "ids.bin", 8)
    with pytest.raises(DlrmError, match=r"damaged.*train/"):
        Store.open(out)
    manifest = json.loads((out / "store.json").read_text())
    (out / "store.json").write_text(json.dumps(manifest | {"format_version": 99}))
    for attempt in lambda: Store.open(out), lambda: prepare(config, out):
        with pytest.raises(DlrmError, match=r"format 99.*upgrade"):
            attempt()


KILLED_AT_THE_SECOND_FILE = """
import os, pathlib, sys
from dlrm.config import load_config
from dlrm.data import prepare
from dlrm.data.store import spill
spill.PART_BYTES = 1
blocks = []
def watch(event, arguments):
    if event == "open" and str(arguments[0]).endswith("columns") and arguments[1] == "w":
        blocks.append(arguments[0])
        if len(blocks) == 2:
            os.kill(os.getpid(), 9)
sys.addaudithook(watch)
config = load_config(None, {"data.train": sys.argv[1], "data.label": "y"})
prepare(config, pathlib.Path(sys.argv[2]))
"""


def test_a_killed_job_is_incomplete_and_its_rerun_keeps_finished_files(
    write, tmp_path, monkeypatch
):
    for day in "12":
        write(as_csv(shop_rows()), f"days/{day}.csv")
    days, out = tmp_path / "days", tmp_path / "store"
    killed = subprocess.run([sys.executable, "-c", KILLED_AT_THE_SECOND_FILE, days, out])
    assert killed.returncode == -9
    assert is_store(out)
    with pytest.raises(DlrmError, match="unfinished"):
        Store.open(out)
    config = load_config(None, {"data.train": str(days), "data.label": "y"})
    unbroken, parsed, parse = prepare(config, tmp_path / "unbroken"), [], spill.Parser.parse
    monkeypatch.setattr(spill, "PART_BYTES", 1)
    monkeypatch.setattr(spill.Parser, "parse", lambda *a: parsed.append(a[1].where(0)) or parse(*a))
    assert samples_of(prepare(config, out).train.batches(9)) == samples_of(
        unbroken.train.batches(9)
    )
    assert parsed == [f"{days}/2.csv, line 2"]
    assert not (out / "parts").exists()


def test_memory_does_not_grow_with_the_rows_when_hashing(fit, write, monkeypatch):
    monkeypatch.setattr(history, "SKETCH_ROWS", 50_000)

    def peak(files):
        paths = [write(content, f"{n}.csv") for n in range(files)]
        tracemalloc.start()
        fit(paths, hash_rows=1000, categorical=["a"], valid=[])
        _, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return most

    content = "y,a\n" + "".join(f"{n % 2},u{n}\n" for n in np.arange(50_000))
    peak(1)
    assert peak(48) < 1.5 * peak(12)


def test_notes_stay_few_however_many_columns_are_left_out(fit, write):
    names = ["y", "a", *(f"empty{n}" for n in range(200))]
    store = fit(write(as_csv([[n % 2, "x", *[""] * 200] for n in range(4)], names)))
    assert len(store.notes) == 21
    assert len(store.encoder.describe()) < 600


@pytest.mark.parametrize("surprise", ["", "a|b"])
def test_other_hosts_parse_some_parts_to_the_same_store(save, tmp_path, monkeypatch, surprise):
    monkeypatch.setattr(spill, "PART_BYTES", 1)
    monkeypatch.setattr(infer, "_SAMPLE_ROWS", 100)
    for day in range(6):
        save(click_frame(5000, day).assign(tag=(day == 4 and surprise) or "c"), f"days/{day}.csv")
    keys = {
        "train": str(tmp_path / "days"),
        "label": "y",
        "overrides": {"item_id": {"hash_rows": 9}},
    }
    config, out, helped = load_config(None, {"data": keys}), tmp_path / "shared", []
    alone, keep = prepare(config, tmp_path / "alone"), spill.Spill._keep

    def waiting_for_help(self, folder, *others):
        keep(self, folder, *others)
        if folder.name == "part":
            helped.append(folder)
        wait_until(lambda: helped)

    monkeypatch.setattr(spill.Spill, "_keep", waiting_for_help)
    with helping_to_prepare(out):
        assert prepare(config, out, shared=True).fingerprint == alone.fingerprint
