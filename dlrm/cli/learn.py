"""The commands that make data and models."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import dlrm
from dlrm.cli import options
from dlrm.cli.output import print_fields
from dlrm.notes import tell
from dlrm.parallel.launch import is_first_rank


def train(
    config: options.ConfigFile = None,
    train: options.Train = None,
    valid: options.Valid = None,
    label: options.Label = None,
    out: Annotated[str | None, Option(metavar="RUN", help="The run folder.")] = None,
    devices: options.Devices = None,
    device: options.Device = None,
    batch_size: options.BatchSize = None,
    epochs: Annotated[int | None, Option(min=1, help="The most passes over the data.")] = None,
    max_steps: Annotated[int | None, Option(min=1, help="The most steps.")] = None,
    seed: options.Seed = None,
    categorical: options.Categorical = None,
    numeric: options.Numeric = None,
    lists: options.Lists = None,
    ignore: options.Ignore = None,
    init_from: Annotated[str | None, Option(metavar="RUN", help="A run to start from.")] = None,
    profile: Annotated[bool, Option("--profile", help="Trace the first steps.")] = False,
    assignments: options.Set = None,
) -> None:
    """Train a model on a click log. The same command resumes a run that was cut short."""
    run = dlrm.train(
        options.build_config(
            config,
            assignments,
            train=train,
            valid=valid,
            label=label,
            out=out,
            devices=devices,
            device=device,
            batch_size=batch_size,
            epochs=epochs,
            max_steps=max_steps,
            seed=seed,
            categorical=categorical,
            numeric=numeric,
            lists=lists,
            ignore=ignore,
            init_from=init_from,
            profile=profile or None,
        )
    )
    if is_first_rank():
        metrics = {f"valid_{name}": value for name, value in run.metrics.items()}
        print_fields({"run": run.path, "steps": run.steps, "best_step": run.best_step, **metrics})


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
        tell(note)
    print_fields({"store": out, "train_rows": len(store.train), "valid_rows": len(store.valid)})


def generate(
    file: Annotated[Path, Argument(metavar="FILE", help=".csv, .parquet, or else Criteo's text.")],
    rows: Annotated[int, Option(min=1, help="How many rows.")],
    seed: Annotated[int, Option(min=0, help="Draws the rows. The planted model is fixed.")] = 0,
) -> None:
    """Write a Criteo-like log with a planted signal."""
    from dlrm import data

    print_fields({"file": file, "rows": rows, "best_possible_auc": data.generate(file, rows, seed)})
