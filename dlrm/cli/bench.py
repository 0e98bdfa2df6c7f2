"""`dlrm bench`."""

import importlib.util
from pathlib import Path
from typing import Annotated, Any, get_args

from typer import Option

from dlrm.bench.plan import PLOT_TITLE, USUAL_PEERS, Mode, Peer, Plan
from dlrm.cli import options
from dlrm.cli.sizing import Source, sized_job
from dlrm.errors import DlrmError
from dlrm.parallel.torchrun import is_first_rank


def bench(
    source: Source = None,
    train: options.Train = None,
    label: options.Label = None,
    regression: options.Regression = None,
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
    model: options.Model = None,
    assignments: options.Set = None,
) -> None:
    """Time training and scoring, for each batch size and device count."""
    from dlrm.bench import results
    from dlrm.bench.sweep import benchmark

    if plot is not None:
        _check_plot(plot)
    if mode == "train" and (quantize or precision != "fp32"):
        raise DlrmError("--precision and --quantize are for scoring; see training.precision")
    shape, config, _ = sized_job(
        source, model, assignments, train=train, label=label, regression=regression, device=device
    )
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
        model=model,
    )
    rows = benchmark(shape, config, plan)
    if is_first_rank():
        print(results.to_json(rows) if as_json else results.to_table(rows))
        if plot is not None:
            results.plot(rows, plot)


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
    if path.is_file() and path.stat().st_size and PLOT_TITLE.encode() not in path.read_bytes():
        raise DlrmError(f"{path} exists and is no earlier plot: choose another --plot")
