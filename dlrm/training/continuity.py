"""What may differ between ranks, between a run and its resume, and from day to day."""

from collections.abc import Iterable
from typing import Any

from dlrm.checkpoint import Checkpoint
from dlrm.config import Config, load_config
from dlrm.errors import DlrmError
from dlrm.parallel.world import World

_WHERE_AND_HOW_LONG = (
    "out",
    "device",
    "devices",
    "kernels",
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

_MAY_CHANGE_DAILY = ("model.dropout", "model.loss", "model.init")


def check_ranks_agree(world: World, facts: dict[str, Any]) -> None:
    first, *others = world.gather(facts)
    for rank, other in enumerate(others, 1):
        if differences := _differences(first, other, first):
            raise DlrmError(f"ranks 0 and {rank} disagree on {differences}")


def check_same_settings(saved: Checkpoint, config: Config, resolved: bool) -> None:
    """Refuses to resume under other settings. Until `resolved`, those that data decides pass."""
    settings = config.flatten()
    keys = [key for key in settings if not key.startswith(_WHERE_AND_HOW_LONG)]
    if not resolved:
        keys = [key for key in keys if settings[key] is not None and not key.startswith("data.")]
    if differences := _differences(saved.config().flatten(), settings, keys):
        raise DlrmError(
            f"{config.out} holds a run with other settings: {differences}. Rerun its config.yaml "
            "to resume it, or choose another --out"
        )


def inherit(base: Checkpoint, config: Config) -> Config:
    """`config`, with the base run's model and optimizer settings wherever it is silent."""
    theirs = base.config().flatten()
    inherited = {
        key: value
        for key, value in theirs.items()
        if key.startswith(("model.", "tables.", "optimizer."))
        and not key.startswith(_WHERE_AND_HOW_LONG)
    }
    config = load_config(None, inherited | config.flatten(only_stated=True))
    fixed = [key for key in theirs if key.startswith("model.") and key not in _MAY_CHANGE_DAILY]
    fixed += ["tables.pooling", "optimizer.name", "optimizer.average"]
    if differences := _differences(theirs, config.flatten(), fixed):
        raise DlrmError(f"--init-from keeps the model and the optimizer, but here {differences}")
    return config


def _differences(old: dict[str, Any], new: dict[str, Any], keys: Iterable[str]) -> str:
    return ", ".join(f"{k} ({old[k]!r} against {new[k]!r})" for k in keys if old[k] != new[k])
