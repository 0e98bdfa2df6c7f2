"""The defaults that depend on how much data there is."""

import math

from dlrm.config.job import Config
from dlrm.config.sources import load_config


def default_batch_size(rows: int) -> int:
    """A power of two near the row count's root: small logs need steps, and large ones speed."""
    return 2 ** min(max(round(math.log2(max(rows, 1)) / 2), 5), 14)


def sized_for(config: Config, rows: int) -> Config:
    """`config` with what it leaves open chosen for this many training rows."""
    batch_size = config.training.batch_size or default_batch_size(rows)
    steps_per_epoch = math.ceil(rows / batch_size)
    valid_every_steps = config.training.valid_every_steps or max(math.ceil(steps_per_epoch / 4), 20)
    return load_config(
        config,
        {"training.batch_size": batch_size, "training.valid_every_steps": valid_every_steps},
    )
