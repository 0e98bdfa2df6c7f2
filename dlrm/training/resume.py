"""What may differ between ranks, and between a run and its resume."""

from typing import Any

from dlrm.checkpoint import Checkpoint
from dlrm.config import Config
from dlrm.config.continuing import RESUMABLE_KEYS, differences
from dlrm.errors import DlrmError
from dlrm.parallel.world import World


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
