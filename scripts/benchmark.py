"""Measures the figures of docs/benchmarks.md, as Markdown. Each run is one `dlrm bench` command.

python scripts/benchmark.py                       every table for this host's device
python scripts/benchmark.py --list                the rows' names and commands
python scripts/benchmark.py 'train kaggle, 128'   the rows whose name holds any of the texts
"""

import itertools
import json
import shlex
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import typer

from dlrm.config import DeviceKind

ROOT = Path(__file__).resolve().parent.parent
PEERS = ("pytorch", "pytorch-per-table", "torchrec")
SYSTEMS = ("dlrm", *PEERS, "floor")
_WITH_HISTORIES = "pytorch,pytorch-per-table,floor"

Result = dict[str, dict[str, Any]]
"""One case's rows of `dlrm bench --json`, by system."""


class Case(NamedTuple):
    table: str
    name: str
    workload: str
    flags: tuple[str, ...]
    batch: int


def speedup(result: Result) -> str:
    """Over the fastest peer, if any was timed."""
    times = [result[peer]["ms_per_step"] for peer in PEERS if peer in result]
    return f"{min(times) / result['dlrm']['ms_per_step']:.2f}x" if times else "-"


def cases(
    table: str,
    job: str,
    batches: list[int],
    flags: str = "",
    against: str = "pytorch,torchrec,floor",
) -> Iterator[Case]:
    """`job` is a mode, a workload, and any more words for the row's name."""
    mode, workload, *_ = job.split()
    options = ("--mode", mode, "--against", against, *flags.split())
    for batch in batches:
        yield Case(table, f"{job}, {batch}", workload, options, batch)


def cpu_cases() -> Iterator[Case]:
    table, everyone = "One process", ",".join(SYSTEMS[1:])
    yield from cases(table, "train kaggle", [128, 2048], against=everyone)
    for workload in "terabyte", "mlperf-small", "bags":
        yield from cases(table, f"train {workload}", [128, 2048])
    yield from cases(table, "train ranking", [128, 2048], against=_WITH_HISTORIES)
    yield from cases(table, "predict kaggle", [1, 128, 2048], against=everyone)
    for workload in "terabyte", "mlperf-small", "bags":
        yield from cases(table, f"predict {workload}", [128, 2048])
    yield from cases(table, "predict ranking", [128, 2048], against=_WITH_HISTORIES)
    for workload in "kaggle", "terabyte", "mlperf-small", "bags":
        yield from cases(
            "Scoring in bf16", f"predict {workload} bf16", [128, 2048], "--precision bf16"
        )

    adagrad = "--set optimizer.name=adagrad"
    for job, flags in {
        "train kaggle Adagrad": adagrad,
        "train terabyte Adagrad": adagrad,
        "train mlperf-small Adagrad": adagrad,
        "train kaggle row-wise Adagrad": "--set optimizer.name=rowwise_adagrad",
        "train bags bf16 tables": "--set tables.dtype=bf16",
        "predict bags fp32 tables": "",
        "predict bags int8 tables": "--quantize int8",
    }.items():
        yield from cases("Optimizers and table types", job, [2048], flags, "floor")

    table, two = "Two processes", "--devices 2 --set tables.placement="
    yield from cases(table, "train kaggle replicated", [128, 2048], two + "replicated")
    for workload in "kaggle", "bags":
        job = f"train {workload} sharded"
        yield from cases(table, job, [2048], two + "sharded", "torchrec,floor")

    three, hundred = [10**7, 10**5, 10], [10 ** (1 + table % 6) for table in range(100)]
    for shape, (flags, batch) in {
        "kaggle dimension 10": ("--set model.dim=10", 2048),
        "terabyte dimension 48": ("--set model.dim=48", 2048),
        "kaggle 3 tables": (f"--set inputs.table_rows={three}".replace(", ", ","), 2048),
        "kaggle 100 tables": (f"--set inputs.table_rows={hundred}".replace(", ", ","), 2048),
        "kaggle odd batch": ("", 1000),
        "kaggle ragged bags": ("--ragged --set inputs.ids_per_bag=5", 2048),
        "kaggle uniform ids": ("--uniform", 2048),
    }.items():
        for mode in "train", "predict":
            yield from cases("Other shapes", f"{mode} {shape}", [batch], flags)


def gpu_cases() -> Iterator[Case]:
    for workload in "mlperf", "kaggle", "terabyte", "mlperf-small", "bags":
        for name, optimizer in ("SGD", "sgd"), ("row-wise Adagrad", "rowwise_adagrad"):
            flags = f"--set optimizer.name={optimizer}"
            yield from cases("One GPU", f"train {workload} {name}", [2048, 65536], flags)
    yield from cases("One GPU", "train mlperf from the host", [65536], "--from-host", "floor")
    yield from cases("One GPU", "predict mlperf bf16", [128, 32768], "--precision bf16")
    yield from cases("One GPU", "train ranking", [2048, 65536], against=_WITH_HISTORIES)
    bf16 = "--precision bf16"
    yield from cases("One GPU", "predict ranking bf16", [128, 32768], bf16, _WITH_HISTORIES)


def run_together(chosen: list[Case]) -> Iterator[tuple[list[Case], list[str]]]:
    """Cases that differ only in their batch size, with the arguments that time them."""
    for (workload, flags), group in itertools.groupby(chosen, lambda c: (c.workload, c.flags)):
        together = list(group)
        batches = ",".join(str(case.batch) for case in together)
        yield together, ["bench", f"configs/bench/{workload}.yaml", "--batch-size", batches, *flags]


def markdown_row(case: Case, result: Result) -> str:
    times = [
        "{ms_per_step:.4g} {precision}".format(**result[s]) if s in result else "" for s in SYSTEMS
    ]
    cells = [case.name, *times, speedup(result), f"{result['dlrm']['zero_activations']:.0%}"]
    return f"| {' | '.join(cells)} |"


def main(
    texts: Annotated[list[str] | None, typer.Argument(help="Parts of rows' names.")] = None,
    device: DeviceKind = "auto",
    seconds: Annotated[float, typer.Option(help="For each system in each row.")] = 2.0,
    listing: Annotated[bool, typer.Option("--list", help="Time nothing.")] = False,
) -> None:
    if device == "auto":
        import torch

        device = "cuda" if torch.cuda.device_count() else "cpu"
    chosen = [
        case
        for case in (gpu_cases() if device == "cuda" else cpu_cases())
        if not texts or any(text in f"{case.table}: {case.name}" for text in texts)
    ]
    if not chosen:
        sys.exit("no row's name holds that text: --list shows them")
    columns = ["Case, batch", *SYSTEMS, "Speed-up", "Zeros"]
    for table, members in itertools.groupby(chosen, lambda case: case.table):
        print(f"\n### {table}\n")
        if not listing:
            print(f"| {' | '.join(columns)} |\n|{'---|' * len(columns)}", flush=True)
        for together, arguments in run_together(list(members)):
            if listing:
                print(
                    *(case.name for case in together), f"    dlrm {shlex.join(arguments)}", sep="\n"
                )
                continue
            command = [sys.executable, "-m", "dlrm", *arguments, "--device", device, "--json"]
            command += ["--seconds", str(seconds)]
            done = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE)
            if done.returncode:
                sys.exit(f"failed: {shlex.join(command)}")
            rows = json.loads(done.stdout)
            for case in together:
                result = {r["system"]: r for r in rows if r["batch_size"] == case.batch}
                print(markdown_row(case, result), flush=True)


if __name__ == "__main__":
    typer.run(main)
