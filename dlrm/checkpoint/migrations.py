"""Reads what earlier formats stored. Nothing else knows how they differ from today's."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from dlrm.config import Config, load_config

FORMAT_1_SETTINGS: dict[str, Any] = {
    "data.statistics": [],
    "model.members": 1,
    "model.interaction": "dot",
    "model.network": None,
    "model.wide_inputs": None,
    "optimizer.table_name": None,
    "training.learn_held_out": False,
    "training.patience": 4,
    "training.unknown_rate": 0.0,
}
"""Keys that format 1 lacked or had another default for, with the values that its runs used."""


def load_saved_config(path: Path) -> Config:
    """The `config.yaml` of a run or a checkpoint. It states every key that its format had."""
    return _with_defaults(load_config(path), FORMAT_1_SETTINGS)


def with_defaults_of_run(config: Config, saved: Config) -> Config:
    """For the command that started a run: what it leaves unsaid keeps the meaning it had then."""
    settings = saved.flatten()
    return _with_defaults(config, {key: settings[key] for key in FORMAT_1_SETTINGS})


def tensor_name(stored: str, part: str, version: int) -> str:
    """Today's name for a tensor of the `weights` or the `optimizer` part."""
    if version == 1 and part == "optimizer" and not stored.startswith("live/"):
        return f"sum/{stored}"  # Adagrad's was the only state.
    return stored


def _with_defaults(config: Config, defaults: Mapping[str, Any]) -> Config:
    return load_config(None, {**defaults, **config.flatten(only_stated=True)})
