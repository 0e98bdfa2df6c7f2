"""What a job keeps of the run that it resumes or starts from."""

from collections.abc import Iterable
from typing import Any

from dlrm.config.job import Config
from dlrm.config.sources import load_config
from dlrm.errors import DlrmError

RESUMABLE_KEYS = (
    "out",
    "device",
    "devices",
    "kernels",
    "replay",
    "data.train",
    "data.valid",
    "tables.placement",
    "tables.shard_above_rows",
    "training.epochs",
    "training.max_steps",
    "training.patience",
    "training.log_every_steps",
    "training.profile",
    "training.stall_seconds",
    "checkpoint.",
)
"""Keys that do not define a run. The data counts by its content, not by its paths."""
_MAY_CHANGE = ("model.dropout", "model.loss", "model.label_weights")


def inherit(base: Config, config: Config) -> Config:
    """`config`, with the base run's model and optimizer settings wherever it is silent."""
    theirs = base.flatten()
    inherited = {
        key: value
        for key, value in theirs.items()
        if key.startswith(("model.", "tables.", "optimizer."))
        and not key.startswith(RESUMABLE_KEYS)
    }
    config = load_config(None, inherited | config.flatten(only_stated=True))
    fixed = [key for key in theirs if key.startswith("model.") and key not in _MAY_CHANGE]
    fixed += ["tables.pooling", "optimizer.name", "optimizer.table_name", "optimizer.average"]
    if found := differences(theirs, config.flatten(), fixed):
        raise DlrmError(f"--init-from keeps the model and the optimizer, but these differ: {found}")
    return config


def differences(old: dict[str, Any], new: dict[str, Any], keys: Iterable[str]) -> str:
    return ", ".join(f"{k} ({old[k]!r} against {new[k]!r})" for k in keys if old[k] != new[k])
