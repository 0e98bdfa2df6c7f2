"""Times whole commands and Python calls on the `kaggle` model, each beside what limits it.

python scripts/benchmark_commands.py            needs about 15 GB in the temporary folder
python scripts/benchmark_commands.py --shards   peak memory of four processes with 4 GB of tables
"""

import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pyarrow.csv
import torch
import typer

import dlrm
from dlrm.checkpoint import Progress, RunFolder
from dlrm.checkpoint.snapshot import write_checkpoint
from dlrm.config import load_config
from dlrm.data import Scan, generate
from dlrm.durable import sync
from dlrm.model import Model
from dlrm.parallel.launch import launch
from dlrm.parallel.replica import Replica
from dlrm.parallel.world import World

KAGGLE = Path(__file__).parents[1] / "configs/bench/kaggle.yaml"
ROWS = 2_000_000


def seconds(action: Callable[[], object], repeats: int = 1) -> float:
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        action()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def command(*arguments: object) -> str:
    line = [sys.executable, "-m", "dlrm", *map(str, arguments)]
    done = subprocess.run(line, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return done.stdout


def time_training(log: Path, run: Path) -> None:
    command("train", KAGGLE, "--train", log, "--out", run, "--epochs=1", "--device=cpu")
    lines = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    rate = statistics.median(line["samples_per_s"] for line in lines if line["split"] == "train")
    (bench,) = json.loads(command("bench", KAGGLE, "--mode=train", "--seconds=5", "--json"))
    alone = bench["samples_per_s"]
    print(f"train from a store: {rate:,.0f} samples/s, {rate / alone:.0%} of bench's {alone:,.0f}")


def time_predicting(log: Path, run: Path) -> None:
    model = dlrm.load(run)
    encoding = seconds(lambda: sum(1 for _ in Scan(model.encoder, log, labelled=False)))
    (bench,) = json.loads(command("bench", run, "--mode=predict", "--seconds=3", "--json"))
    scoring = ROWS / bench["samples_per_s"]
    print(f"{ROWS:,} rows: encoding alone {encoding:.1f} s, scoring alone {scoring:.1f} s")
    for name, action in {
        "dlrm predict": lambda: command("predict", run, log, "--out", log.with_name("scores.csv")),
        "predict in Python": lambda: model.predict(log),
    }.items():
        whole = seconds(action)
        print(f"{name}: {whole:.1f} s, {max(encoding, scoring) / whole:.0%} of the slower's rate")


def time_serving(log: Path, run: Path) -> None:
    loading = seconds(lambda: dlrm.load(run, verify=False), 5)
    print(f"dlrm.load without checksums, after its imports: {loading * 1e3:.0f} ms")
    model, rows = dlrm.load(run), pyarrow.csv.open_csv(log).read_next_batch().to_pylist()
    fresh = iter(rows)
    print(f"one raw row: {seconds(lambda: model.predict(next(fresh)), 1000) * 1e3:.2f} ms")
    candidates = rows[0] | {"C3": [row["C3"] for row in rows[:1000]]}
    print(f"1,000 candidates: {seconds(lambda: model.predict(candidates), 50) * 1e3:.1f} ms")


def time_checkpoint(run: Path) -> None:
    saved = RunFolder(run).best()
    config, encoder = saved.config(), saved.encoder()
    replica = Replica(Model(encoder.shape, config), World(torch.device("cpu")))
    state, weights, copy = (
        {"weights": replica.weights()},
        saved.tensors("weights").path,
        run / "copy",
    )
    timings = {
        "verify": saved.verify,
        "load": lambda: saved.restore(state),
        "save": lambda: write_checkpoint(
            replica.world, run / "again", config, encoder, state, Progress(), ""
        ),
        "plain copy": lambda: shutil.copyfile(weights, copy),
        "its fsync": lambda: sync(copy),
    }
    figures = ", ".join(f"{name} {seconds(action):.2f} s" for name, action in timings.items())
    print(f"checkpoint of {weights.stat().st_size / 1e9:.2f} GB: {figures}")


def peak_growth(world: World, settings: dict[str, Any]) -> list[float]:
    """Each rank's peak memory in a training job, in GB above what it held once idle."""
    from dlrm.kernels import kernels_for
    from dlrm.training.job import run_job

    def gigabytes(field: str) -> float:
        lines = Path("/proc/self/status").read_text().splitlines()
        return next(int(line.split()[1]) for line in lines if line.startswith(field)) * 1024 / 1e9

    kernels_for("auto", "cpu")
    idle = gigabytes("VmRSS")
    run_job(world, {"settings": settings, "saved_settings": [], "model": None})
    return world.all_gather(round(gigabytes("VmHWM") - idle, 2))


def measure_shards(log: Path, run: Path) -> None:
    generate(log, 50_000)
    tables = {"inputs.table_rows": [2_403_847] * 26, "tables.placement": "sharded"}
    settings = load_config(KAGGLE, tables | {"data.train": str(log), "out": str(run)})
    for name, steps in ("train and save", 10), ("resume and save", 20):
        job = settings.flatten(only_stated=True) | {"training.max_steps": steps}
        print(f"{name}: {launch(f'{Path(__file__).stem}:peak_growth', job, 4, 'cpu')} GB")


def main(shards: bool = False) -> None:
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    with tempfile.TemporaryDirectory() as folder:
        log, run = Path(folder, "log.csv"), Path(folder, "run")
        if shards:
            return measure_shards(log, run)
        generate(log, ROWS)
        time_training(log, run)
        time_predicting(log, run)
        time_serving(log, run)
        return time_checkpoint(run)


if __name__ == "__main__":
    typer.run(main)
