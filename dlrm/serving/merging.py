"""Joins small requests into one table, where that cannot change how any of their cells is read.

Parsing costs nearly as much for one row as for thirty. But a column is read as a whole: values of
mixed types become text, and other rows' dates say whether 01/02 is in January.
"""

import re
from collections.abc import Sequence
from types import NoneType
from typing import Any

import pyarrow as pa

from dlrm.config import DataConfig
from dlrm.data import to_table
from dlrm.serving.limits import Query

_MOST_ROWS = 32
_ARROW_TYPES = {str: pa.string(), int: pa.int64(), float: pa.float64(), bool: pa.bool_()}
_PLAIN_TIME = re.compile(r"\d{4}-\d\d-\d\d([T ].*)?|1[0-8]\d{8,}(\.\d*)?")
"""ISO 8601, or a Unix time that cannot be a date's digits."""


def plain_rows(query: Query, settings: DataConfig) -> list[dict[str, Any]] | None:
    """The query as a few rows, if it is that, and their times need no context."""
    if isinstance(query.rows, list):
        rows = query.rows
        if not 0 < len(rows) <= _MOST_ROWS or any(row.keys() != rows[0].keys() for row in rows[1:]):
            return None
    elif {list, dict}.isdisjoint(map(type, query.rows.values())):
        rows = [query.rows]
    else:
        return None
    for name in settings.timestamps:
        times = (str(row[name]) for row in rows if row.get(name) is not None)
        if settings.for_column(name).time_format or not all(map(_PLAIN_TIME.fullmatch, times)):
            return None
    return rows


def merged_table(rows: Sequence[dict[str, Any]], settings: DataConfig) -> pa.Table | None:
    """None unless each row names every column exactly, and each column's values have one type."""
    columns = {}
    try:
        for name in settings.input_columns():
            values = [row[name] for row in rows]
            kinds = set(map(type, values)) - {NoneType} or {str}
            if kinds == {list}:
                columns[name] = to_table([{name: bag} for bag in values], settings)[name]
            elif len(kinds) == 1:
                columns[name] = pa.array(values, _ARROW_TYPES[kinds.pop()])
            elif (
                kinds == {int, float} and name in settings.numeric and _reads_alike(name, settings)
            ):
                columns[name] = pa.array(values, pa.float64())
            else:
                return None
    except (KeyError, OverflowError, pa.ArrowInvalid):  # The last two: integers that do not fit.
        return None
    return pa.table(columns)


def _reads_alike(name: str, settings: DataConfig) -> bool:
    """Whether numbers read the same as their text, which is how one request's mixed ones are."""
    return not settings.for_column(name).missing
