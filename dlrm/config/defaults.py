"""The default that depends on how much data there is."""

import math

from dlrm.config.job import Config
from dlrm.config.sources import load_config


def sized_for(config: Config, rows: int) -> Config:
    """`config` with a batch size, where it has none: a power of two near the row count's root.

    Small logs need many steps, and large ones need speed.
    """
    suited = 2 ** min(max(round(math.log2(max(rows, 1)) / 2), 5), 14)
    return load_config(config, {"training.batch_size": config.training.batch_size or suited})
