"""`dlrm memory`."""

from typing import Annotated, Literal

from typer import Option

from dlrm.cli import options
from dlrm.cli.sizing import Source, sized_job


def memory(
    source: Source = None,
    train: options.Train = None,
    valid: options.Valid = None,
    label: options.Label = None,
    regression: options.Regression = None,
    features: options.Features = None,
    categorical: options.Categorical = None,
    numeric: options.Numeric = None,
    lists: options.Lists = None,
    timestamps: options.Timestamps = None,
    vector_columns: options.VectorColumns = None,
    sequence: options.Sequence = None,
    ignore: options.Ignore = None,
    device: options.Device = None,
    devices: options.Devices = None,
    batch_size: options.BatchSize = None,
    device_gb: Annotated[
        float | None, Option(min=0.001, max=1e6, help="Each device's memory, if not this host's.")
    ] = None,
    quantize: options.Quantize = None,
    form: Annotated[Literal["table", "json", "yaml"], Option("--format")] = "table",
    model: options.Model = None,
    assignments: options.Set = None,
) -> None:
    """Show the memory that each layer needs, and the largest batch that fits."""
    from dlrm.memory import report

    shape, config, network = sized_job(
        source,
        model,
        assignments,
        train=train,
        valid=valid,
        label=label,
        regression=regression,
        features=features,
        categorical=categorical,
        numeric=numeric,
        lists=lists,
        timestamps=timestamps,
        vector_columns=vector_columns,
        sequence=sequence,
        ignore=ignore,
        device=device,
        devices=devices,
        batch_size=batch_size,
    )
    capacity = None if device_gb is None else round(device_gb * 1e9)
    found = report(shape, config, config.devices or 1, None, capacity, bool(quantize), network)
    print({"table": found.to_table, "json": found.to_json, "yaml": found.to_yaml}[form]().rstrip())
