"""Python's own containers, and pandas and Polars frames, as Arrow."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from dlrm.data.cells import is_list, spell
from dlrm.errors import DlrmError

_BAGS = (list, tuple, np.ndarray)


def to_table(frame: Any) -> pa.Table:
    """An Arrow table from a frame, a list of rows or a dict of columns.

    In a dict, a scalar or a single list of ids (`[[1, 2]]`) stands for every row.
    """
    if isinstance(frame, pa.Table):
        return frame
    if isinstance(frame, Mapping):
        return _from_columns(frame)
    if isinstance(frame, list | tuple) and all(isinstance(row, Mapping) for row in frame):
        names = dict.fromkeys(name for row in frame for name in row)
        return _from_columns({name: [row.get(name) for row in frame] for name in names})
    if hasattr(frame, "iloc") and hasattr(frame, "columns"):
        columns = [_column(values) for _, values in frame.items()]
        return pa.table(columns, names=[str(name) for name in frame.columns])
    if hasattr(frame, "to_arrow") and hasattr(frame, "columns"):
        return frame.to_arrow()
    if isinstance(frame, pa.RecordBatch):
        return pa.table(frame)
    raise DlrmError(
        f"cannot read rows from a {type(frame).__name__}: pass a path, an Arrow table, a pandas "
        "or Polars frame, a dict of columns or a list of dicts"
    )


def is_scalar(value: Any) -> bool:
    return isinstance(value, str | bytes) or not hasattr(value, "__len__")


def is_one_bag(value: Any) -> bool:
    return isinstance(value, _BAGS) and all(map(is_scalar, value))


def text_column(values: Sequence[Any], list_separator: str = "|") -> pa.Array:
    """Python values as a text file would spell them, or as lists of such text."""
    if not any(isinstance(value, _BAGS) for value in values):
        return pa.array([v if type(v) is str else spell(v) for v in values], pa.string())
    bags = [
        [spell(item) for item in value]
        if isinstance(value, _BAGS)
        else spell(value).split(list_separator)
        for value in values
    ]
    return pa.array(bags, pa.list_(pa.string()))


def _column(values: Any) -> pa.Array | pa.ChunkedArray:
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return values
    if hasattr(values, "to_arrow"):
        return values.to_arrow()
    if not hasattr(values, "iloc") and hasattr(values, "__array__"):
        values = np.asarray(values)
        values = list(values) if values.ndim > 1 else values
    try:
        return pa.array(values, from_pandas=True)
    except (pa.ArrowException, OverflowError, TypeError):
        # Arrow has no type for mixed values or for 20-digit integers, but text holds both.
        return text_column(list(values))


def _from_columns(columns: Mapping[Any, Any]) -> pa.Table:
    arrays, lengths = {}, {}
    for name, values in columns.items():
        scalar = is_scalar(values)
        array = arrays[str(name)] = _column([values] if scalar else values)
        if not scalar and not (len(array) == 1 and is_list(array.type)):
            lengths[len(array)] = name
    if len(lengths) > 1:
        found = ", ".join(f"{name!r} has {length}" for length, name in lengths.items())
        raise DlrmError(
            f"the columns differ in length: {found}. One list of ids for every row is written "
            "[[1, 2, 3]]"
        )
    rows = next(iter(lengths), 1)
    first = np.zeros(rows, np.int32)
    return pa.table({n: a if len(a) == rows else a.take(first) for n, a in arrays.items()})
