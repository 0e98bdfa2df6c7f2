"""How much of its speed `dlrm train` keeps when more processes share the same CPU cores.

python scripts/benchmark_scaling.py STORE [1 2 8]
"""

import json
import statistics
import tempfile
from pathlib import Path
from typing import Annotated

import typer

import dlrm

SHARE = 4096
_SAMPLES_PER_POINT, _POINTS = 32 * SHARE, 10


def samples_per_second(store: Path, devices: int, placement: str) -> float:
    steps = max(_SAMPLES_PER_POINT // (SHARE * devices), 1)
    settings = {
        "tables.placement": placement,
        "training.log_every_steps": steps,
        "training.valid_every_steps": steps * _POINTS,
        "training.max_steps": steps * _POINTS,
        "training.batch_size": SHARE * devices,
        "training.learn_held_out": False,
    }
    if placement == "sharded":
        settings["tables.shard_above_rows"] = 2000
    with tempfile.TemporaryDirectory(prefix="dlrm-") as out:
        dlrm.train(train=store, out=out, device="cpu", devices=devices, set=settings)
        lines = map(json.loads, Path(out, "metrics.jsonl").read_text().splitlines())
    return statistics.median(line["samples_per_s"] for line in lines if line["split"] == "train")


def main(store: Path, counts: Annotated[list[int] | None, typer.Argument()] = None) -> None:
    for devices in counts or [1, 2, 8]:
        for placement in ["replicated", "sharded"][:devices]:
            rate = samples_per_second(store, devices, placement)
            print(f"{devices} process(es), {placement}: {rate:,.0f} samples/s", flush=True)


if __name__ == "__main__":
    typer.run(main)
