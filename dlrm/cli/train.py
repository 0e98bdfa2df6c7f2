"""`dlrm train`."""

from typing import Annotated

from typer import Option

import dlrm
from dlrm.cli import options
from dlrm.cli.output import print_fields
from dlrm.config import parse_assignments
from dlrm.parallel.torchrun import is_first_rank


def train(
    config: options.ConfigFile = None,
    train: options.Train = None,
    valid: options.Valid = None,
    label: options.Label = None,
    regression: options.Regression = None,
    out: Annotated[str | None, Option(metavar="RUN", help="The run folder.")] = None,
    devices: options.Devices = None,
    device: options.Device = None,
    batch_size: options.BatchSize = None,
    epochs: Annotated[int | None, Option(min=1, help="The most passes over the data.")] = None,
    max_steps: Annotated[int | None, Option(min=1, help="The most steps.")] = None,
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
    profile: Annotated[bool, Option("--profile", help="Trace the first steps.")] = False,
    model: options.Model = None,
    assignments: options.Set = None,
) -> None:
    """Train a model on a labelled log. The same command resumes a run that was cut short."""
    run = dlrm.train(
        config,
        train=train,
        valid=valid,
        label=options.column_names(label),
        regression=options.column_names(regression),
        out=out,
        devices=devices,
        device=device,
        batch_size=batch_size,
        epochs=epochs,
        max_steps=max_steps,
        seed=seed,
        features=options.column_names(features),
        categorical=options.column_names(categorical),
        numeric=options.column_names(numeric),
        lists=options.column_names(lists),
        timestamps=options.column_names(timestamps),
        vector_columns=options.column_names(vector_columns),
        sequence=sequence,
        ignore=options.column_names(ignore),
        init_from=init_from,
        model=model,
        set=parse_assignments(assignments or []) | ({"training.profile": True} if profile else {}),
    )
    if is_first_rank():
        metrics: dict[str, object] = {}
        for name, value in run.metrics.items():
            if isinstance(value, dict):
                metrics |= {f"valid_{key}_{name}": own for key, own in value.items()}
            else:
                metrics[f"valid_{name}"] = value
        print_fields({"run": run.path, "steps": run.steps, "best_step": run.best_step, **metrics})
