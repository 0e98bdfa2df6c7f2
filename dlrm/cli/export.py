"""`dlrm export`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from dlrm.cli import options
from dlrm.cli.output import print_fields


def export(
    run: options.Run,
    out: Annotated[Path, Option(metavar="FOLDER", help="A new or empty folder.")],
    model: options.Model = None,
) -> None:
    """Write the model as ONNX, with its encoder and its embeddings as open files."""
    from dlrm.inference.export import export_run
    from dlrm.model import import_network

    export_run(run, out, import_network(model))
    print_fields({"export": out})
