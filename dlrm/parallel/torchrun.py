"""Whether torchrun started this process."""

import os


def under_torchrun() -> bool:
    return all(name in os.environ for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "MASTER_ADDR"))


def is_first_rank() -> bool:
    """Whether this process is the one to print results: torchrun runs a command on every rank."""
    return not under_torchrun() or os.environ["RANK"] == "0"
