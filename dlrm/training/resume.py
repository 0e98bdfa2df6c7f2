"""What may differ between ranks, and between a run and its resume."""

from collections.abc import Iterable
from typing import Any

from dlrm.checkpoint import Checkpoint
from dlrm.config import Config
from dlrm.errors import DlrmError
from dlrm.parallel.world import World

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


def check_ranks_agree(world: World, facts: dict[str, Any]) -> None:
    first, *others = world.all_gather(facts)
    for rank, other in enumerate(others, 1):
        if found := differences(first, other, first):
            raise DlrmError(f"ranks 0 and {rank} disagree on {found}")


def check_same_settings(saved: Checkpoint, config: Config, resolved: bool) -> None:
    """Refuses to resume under other settings. Until `resolved`, those still to be decided pass."""
    settings = config.flatten()
    keys = [key for key in settings if not key.startswith(RESUMABLE_KEYS)]
    if not resolved:
        undecided = [key for key in keys if settings[key] in (None, "auto")]
        keys = [key for key in keys if key not in undecided and not key.startswith("data.")]
    if found := differences(saved.config().flatten(), settings, keys):
        raise DlrmError(
            f"{config.out} holds a run with other settings: {found}. Rerun its config.yaml "
            "to resume it, or choose another --out"
        )


def differences(old: dict[str, Any], new: dict[str, Any], keys: Iterable[str]) -> str:
    return ", ".join(f"{k} ({old[k]!r} against {new[k]!r})" for k in keys if old[k] != new[k])
