"""`dlrm memory` and `dlrm bench`."""

import importlib.util
import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, get_args

from typer import Argument, Option

from dlrm.bench.plan import USUAL_PEERS, Mode, Peer, Plan
from dlrm.cli import options
from dlrm.config import Config
from dlrm.errors import DlrmError

if TYPE_CHECKING:
    from dlrm.batch import InputShape

Source = Annotated[
    Path | None, Argument(metavar="[CONFIG]", help="A YAML config, or a run folder.")
]


def memory(
    source: Source = None,
    train: options.Train = None,
    valid: options.Valid = None,
    label: options.Label = None,
    categorical: options.Categorical = None,
    numeric: options.Numeric = None,
    lists: options.Lists = None,
    ignore: options.Ignore = None,
    device: options.Device = None,
    devices: options.Devices = None,
    batch_size: options.BatchSize = None,
    device_gb: Annotated[
        float | None, Option(min=0.001, max=1e6, help="Each device's memory, if not this host's.")
    ] = None,
    quantize: options.Quantize = None,
    form: Annotated[Literal["table", "json", "yaml"], Option("--format")] = "table",
    assignments: options.Set = None,
) -> None:
    """Show the memory that each layer needs, and the largest batch that fits."""
    from dlrm.memory import report

    shape, config = _job(
        source,
        assignments,
        train=train,
        valid=valid,
        label=label,
        categorical=categorical,
        numeric=numeric,
        lists=lists,
        ignore=ignore,
        device=device,
        devices=devices,
        batch_size=batch_size,
    )
    capacity = None if device_gb is None else round(device_gb * 1e9)
    found = report(shape, config, config.devices or 1, capacity_bytes=capacity, int8=bool(quantize))
    print({"table": found.to_table, "json": found.to_json, "yaml": found.to_yaml}[form]().rstrip())


def bench(
    source: Source = None,
    train: options.Train = None,
    label: options.Label = None,
    device: options.Device = None,
    devices: Annotated[str | None, Option(metavar="1,2", help="Device counts to time.")] = None,
    batch_size: Annotated[
        str | None, Option(metavar="128,2048", help="Global batch sizes to time.")
    ] = None,
    mode: Annotated[Mode | None, Option(help="Time only this one.")] = None,
    peers: Annotated[
        bool, Option("--peers", help="Also time PyTorch, TorchRec and the matrix products alone.")
    ] = False,
    against: Annotated[
        str | None, Option(metavar="A,B", help=f"Time these peers: {', '.join(get_args(Peer))}.")
    ] = None,
    seconds: Annotated[
        float, Option(min=0.001, max=3600, help="How long to time each system in each case.")
    ] = Plan().seconds,
    uniform: Annotated[bool, Option("--uniform", help="Draw all ids equally often.")] = False,
    ragged: Annotated[bool, Option("--ragged", help="Vary the bags' lengths.")] = False,
    from_host: Annotated[
        bool, Option("--from-host", help="Include feeding our batches to the GPU.")
    ] = False,
    precision: options.ScoringPrecision = "fp32",
    quantize: options.Quantize = None,
    as_json: options.Json = False,
    plot: Annotated[Path | None, Option(metavar="PNG", help="Also draw the results.")] = None,
    assignments: options.Set = None,
) -> None:
    """Time training and scoring, for each batch size and device count."""
    from dlrm.bench import results
    from dlrm.bench.sweep import benchmark

    if plot is not None:
        _check_plot(plot)
    if mode == "train" and (quantize or precision != "fp32"):
        raise DlrmError("--precision and --quantize are for scoring; see training.precision")
    shape, config = _job(source, assignments, train=train, label=label, device=device)
    sizes = (config.training.batch_size,) if config.training.batch_size else Plan().batch_sizes
    plan = Plan(
        devices=_numbers("--devices", devices) or (config.devices,),
        batch_sizes=_numbers("--batch-size", batch_size) or sizes,
        modes=(mode,) if mode else get_args(Mode),
        peers=tuple(dict.fromkeys(USUAL_PEERS * peers + _peers(against))),
        seconds=seconds,
        uniform=uniform,
        ragged=ragged,
        from_host=from_host,
        predict_precision=precision,
        int8=bool(quantize),
    )
    rows = benchmark(shape, config, plan)
    if os.environ.get("RANK", "0") == "0":
        print(results.to_json(rows) if as_json else results.to_table(rows))
        if plot is not None:
            results.plot(rows, plot)


def _job(
    source: Path | None, assignments: list[str] | None, **flags: Any
) -> tuple["InputShape", Config]:
    from dlrm.memory.sizes import find_sizes

    if source is None or not source.is_dir():
        return find_sizes(options.build_config(source, assignments, **flags))
    from dlrm.checkpoint.run_folder import RunFolder

    checkpoint = RunFolder(source).best()
    saved = checkpoint.config()
    config = options.build_config(saved, assignments, **flags)
    if (config.data, config.inputs) == (saved.data, saved.inputs):
        return checkpoint.encoder().shape, config
    return find_sizes(config)


def _numbers(flag: str, text: str | None) -> tuple[int, ...]:
    parts = [] if text is None else [part.strip() for part in text.split(",")]
    if not all(part.isdecimal() and int(part) for part in parts):
        raise DlrmError(f"{flag} takes positive whole numbers joined by commas, not {text!r}")
    return tuple(dict.fromkeys(map(int, parts)))


def _peers(text: str | None) -> tuple[Any, ...]:
    names = () if text is None else tuple(name.strip() for name in text.split(","))
    if not set(names) <= set(get_args(Peer)):
        raise DlrmError(f"--against takes some of {', '.join(get_args(Peer))}, not {text!r}")
    return names


def _check_plot(path: Path) -> None:
    """Before the timing, which would be lost to a plot that cannot be written."""
    if importlib.util.find_spec("matplotlib") is None:
        raise DlrmError("--plot needs matplotlib: pip install matplotlib")
    if path.suffix.lower() not in (".png", ".svg", ".pdf") or not path.parent.is_dir():
        raise DlrmError(f"--plot takes a .png, .svg or .pdf in a folder that exists, not {path}")
