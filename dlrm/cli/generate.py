"""`dlrm generate`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from dlrm.cli.output import print_fields


def generate(
    file: Annotated[Path, Argument(metavar="FILE", help=".csv, .parquet, or else Criteo's text.")],
    rows: Annotated[int, Option(min=1, help="How many rows.")],
    seed: Annotated[int, Option(min=0, help="Draws the rows. The planted model is fixed.")] = 0,
    force: Annotated[bool, Option("--force", help="Replace FILE if it exists.")] = False,
) -> None:
    """Write a Criteo-like log with a planted signal."""
    from dlrm import data

    best = data.generate(file, rows, seed, force)
    print_fields({"file": file, "rows": rows, "best_possible_auc": best})
