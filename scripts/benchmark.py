"""Reproduces the tables of docs/benchmarks.md, as Markdown. Each run is one `dlrm bench` command.

python scripts/benchmark.py                       every table for this host's device
python scripts/benchmark.py --list                the rows' names and commands
python scripts/benchmark.py 'train kaggle, 128'   the rows whose name holds any of the texts
"""

import itertools
import json
import shlex
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import typer

from dlrm.config import DeviceKind, load_config

ROOT = Path(__file__).resolve().parent.parent
PEERS = ("pytorch", "pytorch-per-table", "torchrec")
GROUPS = {"fastest": PEERS, "usual": PEERS[1:]}
SYSTEMS = ("dlrm", *PEERS, "floor")
NAMES = {
    "fastest": "the fastest peer",
    "usual": "the per-table peers",
    "torchrec": "TorchRec",
    "pytorch": "DDP",
    "pytorch-per-table": "per-table DDP",
}

Result = dict[str, dict[str, Any]]
"""One case's rows of `dlrm bench --json`, by system."""


class Target(NamedTuple):
    text: str
    """With a place for the bound and for the measured value."""
    bound: float
    at_least: bool
    measure: Callable[[Result, dict[str, Result]], float]
    """Given its own case and all earlier ones. A KeyError says that something was not timed."""

    def judge(self, result: Result, earlier: dict[str, Result]) -> str:
        goal = ("at least " if self.at_least else "at most ") + self.text.format(f"{self.bound:g}")
        try:
            value = self.measure(result, earlier)
        except KeyError:
            return f"{goal}: not timed"
        met = value >= self.bound if self.at_least else value <= self.bound
        return f"{goal}: {value:.3g}, {'met' if met else '**missed**'}"


class Case(NamedTuple):
    table: str
    name: str
    workload: str
    flags: tuple[str, ...]
    batch: int
    targets: tuple[Target, ...]


def ratio(result: Result, system: str) -> float:
    """How many times faster we are than a system, or than the fastest of a group."""
    if system in GROUPS:
        system = min(result.keys() & GROUPS[system], key=lambda s: ratio(result, s), default="")
    return result[system]["ms_per_step"] / result["dlrm"]["ms_per_step"]


def faster(bound: float, system: str = "fastest") -> Target:
    name = NAMES[system]
    return Target(f"{{}}x {name}", bound, True, lambda result, _: ratio(result, system))


def near_floor(bound: float) -> Target:
    return Target(
        "{}x the floor's time", bound, False, lambda result, _: 1 / ratio(result, "floor")
    )


def near_sgd(workload: str) -> Target:
    """The two are timed in different runs, so each is taken against its own run's floor."""

    def measure(result: Result, earlier: dict[str, Result]) -> float:
        return ratio(earlier[f"train {workload}, 2048"], "floor") / ratio(result, "floor")

    return Target("{}x SGD's time", 1.1, False, measure)


def figure(text: str, bound: float, at_least: bool, key: str, unit: float = 1) -> Target:
    return Target(text, bound, at_least, lambda result, _: result["dlrm"][key] / unit)


def cases(
    table: str,
    job: str,
    targets: dict[int, list[Target]],
    flags: str = "",
    against: str = "pytorch,torchrec,floor",
) -> Iterator[Case]:
    """`job` is a mode, a workload, and any more words for the row's name."""
    mode, workload, *_ = job.split()
    options = ("--mode", mode, "--against", against, *flags.split())
    for batch, goals in targets.items():
        yield Case(table, f"{job}, {batch}", workload, options, batch, tuple(goals))


def cpu_cases() -> Iterator[Case]:
    table, everyone = "One process", ",".join(SYSTEMS[1:])
    tight, twice = [near_floor(1.1)], [faster(2), faster(2, "usual")]
    yield from cases(table, "train kaggle", {128: twice, 2048: tight}, against=everyone)
    yield from cases(table, "train terabyte", {2048: tight})
    yield from cases(table, "train mlperf-small", {2048: tight})
    yield from cases(table, "train bags", {2048: [near_floor(1.25)]})
    scoring = {1: [faster(5), faster(5, "usual")], 128: twice, 2048: tight}
    yield from cases(table, "predict kaggle", scoring, against=everyone)

    table = "Optimizers and table types"
    for workload in "kaggle", "terabyte", "mlperf-small":
        job, flags = f"train {workload} Adagrad", "--set optimizer.name=adagrad"
        yield from cases(table, job, {2048: [near_sgd(workload)]}, flags, "floor")
    for job, flags in {
        "train kaggle row-wise Adagrad": "--set optimizer.name=rowwise_adagrad",
        "train bags bf16 tables": "--set tables.dtype=bf16",
        "predict bags fp32 tables": "",
        "predict bags int8 tables": "--quantize int8",
    }.items():
        yield from cases(table, job, {2048: []}, flags, "floor")

    table, two = "Two processes", "--devices 2 --set tables.placement="
    twice_ddp = [faster(2, "pytorch"), faster(2, "pytorch-per-table")]
    goals = {
        128: [faster(1.7, "torchrec"), *twice_ddp],
        2048: [faster(1.3, "torchrec"), *twice_ddp],
    }
    yield from cases(table, "train kaggle replicated", goals, two + "replicated", everyone)
    for workload, bound in ("kaggle", 1.3), ("bags", 1):
        job, goals = f"train {workload} sharded", {2048: [faster(bound, "torchrec")]}
        yield from cases(table, job, goals, two + "sharded", "torchrec,floor")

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
            yield from cases("Other shapes", f"{mode} {shape}", {batch: [faster(1)]}, flags)


def gpu_cases() -> Iterator[Case]:
    mlperf = load_config(ROOT / "configs/bench/mlperf.yaml")
    table_bytes = sum(mlperf.inputs.table_rows or []) * mlperf.model.dim * 4
    rate = figure("{}M samples/s", 15, True, "samples_per_s", 1e6)
    memory = figure("{}x the tables' memory", 1.25, False, "peak_bytes", table_bytes)
    for workload in "mlperf", "kaggle", "terabyte", "mlperf-small", "bags":
        for name, optimizer in ("SGD", "sgd"), ("row-wise Adagrad", "rowwise_adagrad"):
            more = [rate, memory] if workload == "mlperf" else []
            goals = {2048: [faster(2)], 65536: [faster(2), *more]}
            flags = f"--set optimizer.name={optimizer}"
            yield from cases("One GPU", f"train {workload} {name}", goals, flags)
    yield from cases("One GPU", "train mlperf from the host", {65536: []}, "--from-host", "floor")
    scoring = {
        128: [figure("{} ms", 0.07, False, "ms_per_step")],
        32768: [figure("{}M rows/s", 30, True, "samples_per_s", 1e6)],
    }
    yield from cases("One GPU", "predict mlperf bf16", scoring, "--precision bf16")


def run_together(chosen: list[Case]) -> Iterator[tuple[list[Case], list[str]]]:
    """Cases that differ only in their batch size, with the arguments that time them."""
    for (workload, flags), group in itertools.groupby(chosen, lambda c: (c.workload, c.flags)):
        together = list(group)
        batches = ",".join(str(case.batch) for case in together)
        yield together, ["bench", f"configs/bench/{workload}.yaml", "--batch-size", batches, *flags]


def line(case: Case, result: Result, earlier: dict[str, Result]) -> str:
    ours = result["dlrm"]
    times = [f"{result[s]['ms_per_step']:.4g}" if s in result else "" for s in SYSTEMS]
    cells = [
        case.name,
        *times,
        f"{ratio(result, 'fastest'):.2f}x" if result.keys() & PEERS else "",
        f"{1 / ratio(result, 'floor'):.2f}x",
        f"{ours['zero_activations']:.0%}",
        "; ".join(target.judge(result, earlier) for target in case.targets),
    ]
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
    results: dict[str, Result] = {}
    columns = ["Case, batch", *SYSTEMS, "Speed-up", "Of floor", "Zeros", "Targets"]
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
                results[case.name] = {r["system"]: r for r in rows if r["batch_size"] == case.batch}
                print(line(case, results[case.name], results), flush=True)


if __name__ == "__main__":
    typer.run(main)
