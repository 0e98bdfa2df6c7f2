"""The commands that put a trained model to work."""

import json
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from dlrm.cli import options
from dlrm.cli.output import print_fields, print_groups
from dlrm.config import DeviceKind, parse_assignments
from dlrm.notes import log
from dlrm.parallel.launch import is_first_rank, launch


def _launch(
    target: str,
    devices: int | None,
    device: DeviceKind | None,
    assignments: list[str] | None,
    **job: Any,
) -> Any:
    job["set"] = parse_assignments(assignments or [])
    return launch(f"dlrm.inference.jobs:{target}", job, devices, device or "auto")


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
    assignments: options.Set = None,
) -> None:
    """Measure a run's best checkpoint on labelled rows."""
    how = {"batch_size": batch_size, "precision": precision, "quantize": quantize}
    what = {"run": str(run), "file": file, "by": by, "user": user}
    results = _launch("evaluate_file", devices, device, assignments, **what, **how)
    if not is_first_rank():
        return
    if as_json:
        print(json.dumps(results, indent=2))
        return
    groups = results.pop("by", None)
    print_fields(results)
    if by is not None:
        print()
        print_groups(by, groups)


def predict(
    run: options.Run,
    file: options.File,
    out: Annotated[Path, Option(help="Where the scores go: .csv, .tsv or .parquet.")],
    keep: Annotated[
        list[str] | None, Option(metavar="COL", help="A column to copy out. Repeatable.")
    ] = None,
    devices: options.Devices = None,
    device: options.Device = None,
    batch_size: options.BatchSize = None,
    precision: options.ScoringPrecision = "fp32",
    quantize: options.Quantize = None,
    assignments: options.Set = None,
) -> None:
    """Write each row's probability of a click, in input order."""
    how = {"batch_size": batch_size, "precision": precision, "quantize": quantize}
    what = {"run": str(run), "file": file, "out": str(out), "keep": keep or []}
    rows = _launch("predict_file", devices, device, assignments, **what, **how)
    if is_first_rank():
        log.info("wrote %s scores to %s", f"{rows:,}", out)


def export(
    run: options.Run,
    out: Annotated[Path, Option(metavar="FOLDER", help="A new or empty folder.")],
) -> None:
    """Write the model as ONNX, with its encoder and its embeddings as open files."""
    from dlrm.inference.export import export_run

    export_run(run, out)
    print_fields({"export": out})
