"""The defaults that depend on the data or on other keys."""

import math
from typing import Any

from dlrm.config.job import Config
from dlrm.config.sources import load_config


def resolve_defaults(config: Config, tables: int, rows: int | None) -> Config:
    """`config` with its learning rates, its interaction and, given `rows`, its batch size."""
    lr, table_lr = config.optimizer.rates
    resolved: dict[str, Any] = {"optimizer.lr": lr}
    if table_lr != lr:
        resolved["optimizer.table_lr"] = table_lr
    if config.model.network is None:
        resolved["model.interaction"] = config.model.interaction_for(tables)
    if rows is not None and config.training.batch_size is None:
        # A power of two near the root of the rows: small logs need many steps, large ones speed.
        resolved["training.batch_size"] = 2 ** min(max(round(math.log2(max(rows, 1)) / 2), 5), 14)
    return load_config(config, resolved)
