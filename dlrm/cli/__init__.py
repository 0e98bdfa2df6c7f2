"""The `dlrm` command: flags in, one call, output. Each command imports what it needs when run."""

import atexit
import gc
import sys
from collections.abc import Sequence

import typer

from dlrm.cli import (
    bench,
    evaluate,
    explain,
    export,
    generate,
    memory,
    predict,
    prepare,
    serve,
    train,
)
from dlrm.cli.command import StrictCommand
from dlrm.errors import DlrmError, StoppedError
from dlrm.notes import show_notes

app = typer.Typer(
    help="Train DLRM click and ranking models on your own log, on any number of devices.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (
    train.train,
    evaluate.evaluate,
    predict.predict,
    explain.explain,
    serve.serve,
    prepare.prepare,
    memory.memory,
    bench.bench,
    export.export,
    generate.generate,
):
    app.command(cls=StrictCommand)(command)


def main(arguments: Sequence[str] | None = None) -> None:
    show_notes()
    # Importing torch makes many lasting objects. Searching them for garbage, as they arrive
    # and again on exit, is a fifth of a short command's time.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    try:
        app(arguments, prog_name="dlrm")
    except StoppedError as error:
        print(error, file=sys.stderr)
        sys.exit(128 + error.signal_number)
    except (DlrmError, OSError) as error:
        sys.exit(f"error: {error}")
