"""`dlrm predict`."""

from typing import Annotated, Any

from typer import Option

from dlrm.cli import options
from dlrm.config import parse_assignments
from dlrm.notes import log
from dlrm.parallel.launch import launch
from dlrm.parallel.torchrun import is_first_rank


def predict(
    run: options.Run,
    file: options.File,
    out: Annotated[str, Option(metavar="FILE", help="A .csv, .tsv or .parquet path or URL.")],
    keep: Annotated[
        list[str] | None, Option(metavar="COL", help="A column to copy out. Repeatable.")
    ] = None,
    devices: options.Devices = None,
    device: options.Device = None,
    batch_size: options.BatchSize = None,
    precision: options.ScoringPrecision = "fp32",
    quantize: options.Quantize = None,
    model: options.Model = None,
    assignments: options.Set = None,
) -> None:
    """Write each row's prediction for every label, in input order."""
    how = {"batch_size": batch_size, "precision": precision, "quantize": quantize}
    what: dict[str, Any] = {
        "run": str(run),
        "model": model,
        "file": file,
        "out": out,
        "keep": keep or [],
    }
    job = what | how | {"set": parse_assignments(assignments or [])}
    rows = launch("dlrm.inference.jobs:predict_file", job, devices, device or "auto")
    if is_first_rank():
        log.info("wrote %s scores to %s", f"{rows:,}", out)
