"""`dlrm.train`. It imports no torch, so the processes that it starts need not wait for that."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dlrm.config import Config, DeviceKind, load_config, load_settings
from dlrm.errors import DlrmError
from dlrm.parallel.launch import launch, starts_processes
from dlrm.paths import absolute, is_url

Source = Any
"""A file, folder, glob, URL or store; a list of those; or a table, a frame or a dict of columns."""


@dataclass(frozen=True)
class TrainedRun:
    """A finished run. It stands for its folder's path, so `dlrm.load` takes it."""

    path: Path
    steps: int
    best_step: int | None
    metrics: dict[str, Any]
    """On the validation rows, at `best_step`. With several labels, by label."""

    def __fspath__(self) -> str:
        return str(self.path)


def train(
    config: str | Path | Config | Mapping[str, Any] | None = None,
    *,
    train: Source = None,
    valid: Source = None,
    label: str | Sequence[str] | None = None,
    regression: str | Sequence[str] | None = None,
    out: str | Path | None = None,
    devices: int | None = None,
    device: DeviceKind | None = None,
    batch_size: int | None = None,
    epochs: int | None = None,
    max_steps: int | None = None,
    seed: int | None = None,
    features: Sequence[str] | None = None,
    categorical: Sequence[str] | None = None,
    numeric: Sequence[str] | None = None,
    lists: Sequence[str] | None = None,
    timestamps: Sequence[str] | None = None,
    vector_columns: Sequence[str] | None = None,
    sequence: str | Sequence[str] | Mapping[str, str] | None = None,
    ignore: Sequence[str] | None = None,
    init_from: str | os.PathLike[str] | None = None,
    model: type | str | None = None,
    on_validation: Callable[[int, dict[str, Any]], bool | None] | None = None,
    set: Mapping[str, Any] | None = None,
) -> TrainedRun:
    """Trains a model into the folder `out`, or resumes the run that is there.

    The arguments are the flags of `dlrm train`. `config` is a YAML file or its content, and `set`
    maps dotted keys to values, as in `{"optimizer.lr": 0.1}`. `model` is a network's class, or its
    `module:Class`. `on_validation(step, metrics)` runs in this process after each validation, and
    stops the run by returning True or raising.
    """
    if not isinstance(set, Mapping | None):
        raise DlrmError("set takes a dict, such as {'optimizer.lr': 0.1}")
    base = open_config(config)
    job = load_settings(
        base,
        set or {},
        label=label,
        regression=regression,
        out=out,
        devices=devices,
        device=device,
        batch_size=batch_size,
        epochs=epochs,
        max_steps=max_steps,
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
    if not job.out:
        raise DlrmError("name the run folder with --out")
    if is_url(job.out):
        raise DlrmError(f"a run folder must be on a mounted file system, which {job.out} is not")
    folder = Path(absolute(job.out))
    job = load_settings(
        job,
        {"out": str(folder)},
        train=_paths(job.data.train if train is None else train, folder),
        valid=_paths(job.data.valid if valid is None else valid, folder),
        init_from=job.training.init_from and absolute(job.training.init_from),
    )
    if not job.data.train:
        raise DlrmError("name the log to train on with --train")
    if isinstance(model, type) and starts_processes(job.devices):
        model = _importable_name(model)
    elif starts_processes(job.devices) and not isinstance(model, str | None):
        raise DlrmError(f"model takes a subclass of torch.nn.Module, not a {type(model).__name__}")
    progress = launch(
        "dlrm.training.job:run_job",
        {
            "settings": job.flatten(only_stated=True),
            "saved_settings": [base.flatten()] if _is_saved_config(config) else [],
            "model": model,
        },
        job.devices,
        job.device,
        job.training.stall_seconds,
        (lambda message: bool(on_validation(*message))) if on_validation else None,
    )
    return TrainedRun(folder, progress["step"], progress["best_step"], progress["best"])


def open_config(source: str | Path | Config | Mapping[str, Any] | None) -> Config:
    """The config as given. One that a run saved keeps the meaning that it had then."""
    if isinstance(source, Mapping):
        return load_config(None, source)
    if isinstance(source, str | Path) and _is_saved_config(source):
        from dlrm.checkpoint.migrations import load_saved_config

        return load_saved_config(Path(source))
    return load_config(source)


def _is_saved_config(source: object) -> bool:
    return (
        isinstance(source, str | Path)
        and Path(source).name == "config.yaml"
        and any(Path(source).with_name(name).exists() for name in ("run.json", "checkpoint.json"))
    )


def _importable_name(network: type) -> str:
    if network.__module__ == "__main__" or "<locals>" in network.__qualname__:
        raise DlrmError(
            f"each device's process must import {network.__name__}, which is defined in a script, "
            "a notebook or a function: move it to a module of its own, or train on one device"
        )
    return f"{network.__module__}:{network.__qualname__}"


def _paths(source: Source, run_folder: Path) -> list[str]:
    if isinstance(source, str | os.PathLike):
        source = [source]
    if isinstance(source, list | tuple) and all(isinstance(s, str | os.PathLike) for s in source):
        return [absolute(path) for path in source]
    from dlrm.training.frames import keep_frame

    return [str(keep_frame(source, run_folder))]
