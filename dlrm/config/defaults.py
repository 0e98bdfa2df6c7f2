"""The defaults that depend on the data or on other keys."""

import math
from typing import Any

from dlrm.config.job import Config
from dlrm.config.model import DLRM_KEYS
from dlrm.config.sources import load_config

_MOST_MEMBERS, _MEMBER_LOOKUPS = 4, 16_000_000


def resolve_defaults(config: Config, tables: int, rows: int | None, statistics: int = 0) -> Config:
    """`config` with all that depends on the numbers of tables, rows and groups of statistics."""
    lr, table_lr = config.optimizer.rates
    resolved: dict[str, Any] = {"optimizer.lr": lr}
    if table_lr != lr:
        resolved["optimizer.table_lr"] = table_lr
    if config.model.network is None:
        resolved["model.interaction"] = config.model.interaction_for(tables)
        resolved["model.members"] = config.model.members or _members(config, tables, rows)
        if config.model.wide_inputs is None and config.model.first_order and statistics:
            resolved["model.wide_inputs"] = (1 + max(len(config.data.labels), 1)) * statistics
    if rows is not None and config.training.batch_size is None:
        # A power of two near the root of the rows: small logs need many steps, large ones speed.
        resolved["training.batch_size"] = 2 ** min(max(round(math.log2(max(rows, 1)) / 2), 5), 14)
    return load_config(config, resolved)


def _members(config: Config, tables: int, rows: int | None) -> int:
    """As many as a few seconds pay for. A model of another shape is just that model."""
    reshaped = config.model.changed("dim", *(k for k in DLRM_KEYS if k not in ("dropout", "init")))
    if rows is None or reshaped or config.inputs.table_rows or config.data.table_sizes():
        return 1
    return min(max(_MEMBER_LOOKUPS // (max(rows, 1) * (tables + 10)), 1), _MOST_MEMBERS)
