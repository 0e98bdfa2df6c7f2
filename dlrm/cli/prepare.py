"""`dlrm prepare`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from dlrm.cli import options
from dlrm.cli.output import print_fields
from dlrm.notes import log_note


def prepare(
    out: Annotated[Path, Option(metavar="STORE", help="The store's folder.")],
    config: options.ConfigFile = None,
    train: options.Train = None,
    valid: options.Valid = None,
    label: options.Label = None,
    seed: options.Seed = None,
    categorical: options.Categorical = None,
    numeric: options.Numeric = None,
    lists: options.Lists = None,
    ignore: options.Ignore = None,
    assignments: options.Set = None,
) -> None:
    """Encode a log into a store that many runs can train from. `train` does this by itself."""
    settings = options.build_config(
        config,
        assignments,
        train=train,
        valid=valid,
        label=label,
        seed=seed,
        categorical=categorical,
        numeric=numeric,
        lists=lists,
        ignore=ignore,
    )
    from dlrm import data

    store = data.prepare(settings, out)
    for note in store.encoder.describe(), *store.notes:
        log_note(note)
    print_fields({"store": out, "train_rows": len(store.train), "valid_rows": len(store.valid)})
