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
    regression: options.Regression = None,
    seed: options.Seed = None,
    features: options.Features = None,
    categorical: options.Categorical = None,
    numeric: options.Numeric = None,
    lists: options.Lists = None,
    timestamps: options.Timestamps = None,
    vector_columns: options.VectorColumns = None,
    sequence: options.Sequence = None,
    ignore: options.Ignore = None,
    init_from: options.InitFrom = None,
    assignments: options.Set = None,
) -> None:
    """Encode a log into a store that many runs can train from. `train` does this by itself."""
    settings = options.build_config(
        config,
        assignments,
        train=train,
        valid=valid,
        label=label,
        regression=regression,
        seed=seed,
        features=features,
        categorical=categorical,
        numeric=numeric,
        lists=lists,
        timestamps=timestamps,
        vector_columns=vector_columns,
        sequence=sequence,
        ignore=ignore,
        init_from=init_from,
    )
    from dlrm import data

    base = None
    if settings.training.init_from:
        from dlrm.checkpoint import RunFolder

        base = RunFolder(settings.training.init_from).best(verify=()).encoder()
    store = data.prepare(settings, out, base)
    for note in store.encoder.describe(), *store.notes:
        log_note(note)
    print_fields({"store": out, "train_rows": len(store.train), "valid_rows": len(store.valid)})
