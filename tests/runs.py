"""Small logs, and ways to run and inspect the product, for many tests."""

import hashlib
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pytest
import torch
from safetensors.torch import load_file

import dlrm
from dlrm.cli import main

ROOT = Path(__file__).parents[1]
SMALL = {
    "model.dim": 6,
    "model.bottom": [8],
    "model.top": [12],
    "data.min_count": 1,
    "data.statistics": [],
    "data.numeric_buckets": 4,
    "training.batch_size": 32,
    "training.epochs": 2,
    "training.patience": 0,
    "device": "cpu",
}


def clicks(rows=600, seed=0, users=range(30)):
    """Even users click far more often than odd ones."""
    random = np.random.default_rng(seed)
    user, price = random.choice(users, rows), random.lognormal(2, 1, rows).round(2)
    tags = ["|".join(random.choice(list("abcdef"), n)) for n in random.integers(0, 4, rows)]
    return pa.table(
        {
            "user": [f"u{number}" for number in user],
            "item": [f"i{number}" for number in random.integers(0, 12, rows)],
            "price": price,
            "tags": tags,
            "click": (random.random(rows) < np.where(user % 2, 0.1, 0.8)).astype(int),
        }
    )


def write_clicks(path, **arguments):
    pyarrow.csv.write_csv(clicks(**arguments), path)
    return path


def train(log, out, settings=(), **flags):
    return dlrm.train(train=log, label="click", out=out, set=SMALL | dict(settings), **flags)


def train_arguments(log, out, settings=(), *flags):
    assignments = [f"--set={key}={value}" for key, value in (SMALL | dict(settings)).items()]
    return ["train", "--train", log, "--label", "click", "--out", out, *assignments, *flags]


def command(*arguments):
    return [sys.executable, "-m", "dlrm", *map(str, arguments)]


def cli(*arguments, **options):
    return subprocess.run(
        command(*arguments), capture_output=True, text=True, timeout=240, **options
    )


def run_here(*arguments):
    """The exit status, or the message that the command would end with."""
    with pytest.raises(SystemExit) as ended:
        main(list(map(str, arguments)))
    return ended.value.code


def succeeds(*arguments, **options):
    done = cli(*arguments, **options)
    assert done.returncode == 0, done.stderr
    return done


def checkpoints(run):
    return sorted(Path(run, "checkpoints").glob("step-*"))


def last_state(run):
    """The newest checkpoint's weights and optimizer state, read by the safetensors library."""
    return {
        f"{file.stem}/{name}": value
        for file in checkpoints(run)[-1].glob("*.safetensors")
        for name, value in load_file(file).items()
    }


def assert_same_state(run, other, tolerance=0.0):
    ours, theirs = last_state(run), last_state(other)
    assert ours and checkpoints(run)[-1].name == checkpoints(other)[-1].name
    torch.testing.assert_close(ours, theirs, rtol=tolerance, atol=tolerance)


def logged(run, split):
    lines = map(json.loads, Path(run, "metrics.jsonl").read_text().splitlines())
    return [line for line in lines if line["split"] == split]


def contents(folder):
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    return {path: hashlib.sha256(path.read_bytes()).digest() for path in files}


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.01)
    return result


def children(pid):
    lists = Path(f"/proc/{pid}/task").glob("*/children")
    return sorted(int(child) for path in lists for child in path.read_text().split())


def is_alive(pid):
    try:
        os.kill(pid, 0)
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except (ProcessLookupError, FileNotFoundError):
        return False
