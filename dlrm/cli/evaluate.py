"""`dlrm evaluate`."""

import json
from typing import Annotated, Any

from typer import Option

from dlrm.cli import options
from dlrm.cli.output import print_fields, print_groups
from dlrm.config import parse_assignments
from dlrm.parallel.launch import launch
from dlrm.parallel.torchrun import is_first_rank


def evaluate(
    run: options.Run,
    file: options.File,
    as_json: options.Json = False,
    by: Annotated[str | None, Option(metavar="COL", help="Also give each value's metrics.")] = None,
    user: Annotated[str | None, Option(metavar="COL", help="Also give the per-user AUC.")] = None,
    devices: options.Devices = None,
    device: options.Device = None,
    batch_size: options.BatchSize = None,
    precision: options.ScoringPrecision = "fp32",
    quantize: options.Quantize = None,
    model: options.Model = None,
    assignments: options.Set = None,
) -> None:
    """Measure a run's model on labelled rows."""
    how = {"batch_size": batch_size, "precision": precision, "quantize": quantize}
    what: dict[str, Any] = {"run": str(run), "model": model, "file": file, "by": by, "user": user}
    job = what | how | {"set": parse_assignments(assignments or [])}
    results = launch("dlrm.inference.jobs:evaluate_file", job, devices, device or "auto")
    if not is_first_rank():
        return
    if as_json:
        print(json.dumps(results, indent=2))
        return
    has_several = all(isinstance(own, dict) for own in results.values())
    for number, (label, own) in enumerate(results.items() if has_several else [("", results)]):
        groups = own.pop("by", None)
        if number:
            print()
        print_fields({"label": label} | own if has_several else own)
        if by is not None:
            print()
            print_groups(by, groups)
