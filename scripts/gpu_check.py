"""Runs the GPU tests and benchmarks within a time limit, and prints each result by its target.

python scripts/gpu_check.py                    everything, the most important first
python scripts/gpu_check.py mlperf AUC         the checks whose name holds any of the texts
"""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from pathlib import Path
from typing import Annotated, Any

import torch
import typer
from benchmark import ROOT, Case, gpu_cases, run_together, speedup

TESTS = ("tests/gpu", "tests/kernels", "tests/training/test_oracle.py")
BATCH = 65_536
LOG_ROWS = 5_000_000

Lines = Iterator[tuple[str, str]]


class Checks:
    """Each check yields the names and verdicts of its lines in the table."""

    def __init__(self, seconds: float, scratch: Path, device: str = "cuda") -> None:
        self.deadline, self.scratch, self.device = time.monotonic() + seconds, scratch, device

    def by_name(self) -> dict[str, Callable[[], Lines]]:
        benchmarks: dict[str, Callable[[], Lines]] = {
            cases[0].name.rpartition(",")[0]: partial(self.benchmark, cases, arguments)
            for cases, arguments in run_together(list(gpu_cases()))
        }
        headline = {name: run for name, run in benchmarks.items() if "mlperf " in name}
        return {"tests": self.tests, **headline, "store": self.store, "AUC": self.auc} | benchmarks

    def tests(self) -> Lines:
        output = self._python("pytest", "-q", "-n", "4", "-k", "not numba and not compile", *TESTS)
        yield "tests", output.splitlines()[-1]

    def benchmark(self, cases: list[Case], arguments: list[str]) -> Lines:
        rows = self._bench(*arguments[1:])
        for case in cases:
            result = {row["system"]: row for row in rows if row["batch_size"] == case.batch}
            yield case.name, f"{result['dlrm']['ms_per_step']:.3f} ms, speed-up {speedup(result)}"

    def store(self) -> Lines:
        # The same step as `mlperf`, without 17 GB of checkpoint.
        config, store = "configs/bench/mlperf-small.yaml", self.scratch / "store"
        self._python("dlrm", "prepare", config, "--train", self._log, "--out", store)
        job = config, "--train", store, "--batch-size", BATCH
        [resident] = self._bench(*job, "--mode", "train")
        settings = "--epochs=4", "--set=training.log_every_steps=20", "--set=training.patience=0"
        points = self._train("fed", "train", *job, *settings)
        share = statistics.median(p["samples_per_s"] for p in points) / resident["samples_per_s"]
        yield (
            "train from a store",
            _verdict("at least 90% of the rate", f"{share:.0%}", share >= 0.9),
        )

    def auc(self) -> Lines:
        job = "--train", self._log, "--epochs=1"
        bf16, fp32 = (
            self._train(name, "valid", *job, f"--set=training.precision={name}")[-1]["auc"]
            for name in ("bf16", "fp32")
        )
        met = abs(bf16 - fp32) <= 0.001
        yield "AUC in bf16", _verdict(f"within 0.001 of {fp32:.4f}", f"{bf16:.4f}", met)

    @cached_property
    def _log(self) -> Path:
        log = self.scratch / "log.txt"
        self._python("dlrm", "generate", log, "--rows", LOG_ROWS)
        return log

    def _bench(self, *arguments: object) -> list[dict[str, Any]]:
        flags = "--device", self.device, "--seconds", 0.3, "--json"
        return json.loads(self._python("dlrm", "bench", *arguments, *flags))

    def _train(self, name: str, split: str, *arguments: object) -> list[dict[str, Any]]:
        run = self.scratch / name
        self._python("dlrm", "train", *arguments, "--device", self.device, "--out", run)
        lines = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
        return [line for line in lines if line["split"] == split]

    def _python(self, *arguments: object) -> str:
        command = [sys.executable, "-m", *map(str, arguments)]
        left = self.deadline - time.monotonic()
        return subprocess.check_output(command, cwd=ROOT, text=True, timeout=left)


def _verdict(target: str, value: str, met: bool) -> str:
    return f"{target}: {value}, {'met' if met else '**missed**'}"


def check(checks: Checks, texts: list[str]) -> bool:
    """Whether every chosen check ran and met its target."""
    chosen = {n: run for n, run in checks.by_name().items() if any(text in n for text in texts)}
    if not chosen:
        sys.exit(f"no check's name holds that text: {', '.join(checks.by_name())}")
    lines: list[tuple[str, str]] = []
    for name, run in chosen.items():
        try:
            lines.extend(run())
        except subprocess.TimeoutExpired:
            lines.append((name, "**out of time**: run it by name"))
        except subprocess.CalledProcessError as error:
            print(error.stdout, file=sys.stderr)
            lines.append((name, "**failed**: see above"))
    print("| Check | Result |\n|---|---|", *(f"| {n} | {text} |" for n, text in lines), sep="\n")
    return not any("**" in text or "not timed" in text for _, text in lines)


def main(
    texts: Annotated[list[str] | None, typer.Argument(help="Parts of checks' names.")] = None,
    minutes: Annotated[float, typer.Option(help="Checks that do not fit are listed.")] = 9.5,
) -> None:
    if not torch.cuda.device_count():
        sys.exit("this host has no GPU: `make test` checks what can be checked without one")
    with tempfile.TemporaryDirectory(prefix="dlrm-") as scratch:
        sys.exit(not check(Checks(minutes * 60, Path(scratch)), texts or [""]))


if __name__ == "__main__":
    typer.run(main)
