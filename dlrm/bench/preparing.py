"""Times `dlrm prepare`, as a whole command, against Arrow merely reading the same file."""

import multiprocessing
import shutil
import statistics
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from pyarrow import csv

from dlrm.data import generate
from dlrm.errors import DlrmError

FILES = {"text": "log.tsv", "gzip": "log.tsv.gz", "parquet": "log.parquet", "lists": "lists.csv"}
_LIST_BLOCK_ROWS = 100_000
# The command reports its own peak, since `getrusage` would count its parent's as well.
_MEASURED = (
    "import atexit, runpy; atexit.register(lambda: print(open('/proc/self/status').read())); "
    "runpy.run_module('dlrm', run_name='__main__')"
)


class Timing(NamedTuple):
    form: str
    rows: int
    prepare_seconds: float
    peak_bytes: int
    read_seconds: list[float]
    """Arrow's first read in a new process, then its second, which finds its memory mapped."""


def make_log(form: str, rows: int, folder: Path) -> Path:
    """The log in this form, which is written only if it is not there."""
    path = folder / f"{rows}.{FILES[form]}"
    if not path.exists():
        (_write_lists if form == "lists" else generate)(path, rows)
    return path


def time_form(
    form: str, rows: int, folder: Path, repeats: int, settings: list[str], compare: bool
) -> Timing:
    """Medians of alternating trials. Arrow's read needs memory for the whole file."""
    path, ours, peaks, theirs = make_log(form, rows, folder), [], [], []
    for _ in range(repeats):
        seconds, peak = _time_prepare(path, folder / "store", settings)
        ours.append(seconds)
        peaks.append(peak)
        if compare:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                theirs.append(list(process.map(_time_read, [form] * 2, [path] * 2)))
    bare = [statistics.median(times) for times in zip(*theirs, strict=True)]
    return Timing(form, rows, statistics.median(ours), max(peaks), bare)


def _time_prepare(path: Path, out: Path, settings: list[str]) -> tuple[float, int]:
    command = [sys.executable, "-c", _MEASURED, "prepare", "--train", str(path), "--label", "label"]
    command += ["--out", str(out), *(f"--set={setting}" for setting in settings)]
    start = time.perf_counter()
    done = subprocess.run(command, capture_output=True, text=True)
    seconds = time.perf_counter() - start
    if done.returncode:
        raise DlrmError(f"prepare failed: {done.stderr}")
    shutil.rmtree(out)
    return seconds, int(done.stdout.split("VmHWM:")[-1].split()[0]) * 1024


def _time_read(form: str, path: Path) -> float:
    start = time.perf_counter()
    if form == "parquet":
        pq.read_table(path)
    elif form == "lists":
        csv.read_csv(path)
    else:
        names = csv.ReadOptions(autogenerate_column_names=True)
        csv.read_csv(path, names, csv.ParseOptions(delimiter="\t"))
    return time.perf_counter() - start


def _write_lists(path: Path, rows: int) -> None:
    """A user, an item, and two lists of 0 to 20 skewed ids."""
    generator = np.random.default_rng(0)

    def ids(count: int) -> pa.Array:
        return pa.array((1e6 ** generator.random(count)).astype(np.int32)).cast(pa.string())

    def lists(count: int) -> pa.Array:
        offsets = np.cumsum([0, *generator.integers(0, 21, count)], dtype=np.int32)
        return pc.binary_join(pa.ListArray.from_arrays(offsets, ids(offsets[-1])), "|")

    with path.open("wb") as file:
        for start in range(0, rows, _LIST_BLOCK_ROWS):
            count = min(_LIST_BLOCK_ROWS, rows - start)
            columns = {"label": generator.integers(0, 2, count), "user": ids(count)}
            columns |= {"item": ids(count), "seen": lists(count), "tags": lists(count)}
            options = csv.WriteOptions(include_header=not start, quoting_style="none")
            csv.write_csv(pa.table(columns), file, options)
