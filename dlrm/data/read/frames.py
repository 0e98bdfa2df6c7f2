"""Python's own containers, and pandas and Polars frames, as Arrow."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from numbers import Real
from types import NoneType
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dlrm.config import DataConfig
from dlrm.data.read.names import fold, replaced_columns
from dlrm.errors import DlrmError

WEIGHT_NAME = re.compile(r"(?i).*(weight|score|value|count)s?|w")
"""Of the field that holds the weight, in a record of an id and its weight."""

_WORD = re.compile(r"(?i)(?!null$|none$|nan?$)[-+.\w]+")
"""Text that may be meant as a weight, but not as ids with their weights, or as none."""
_BAGS = (list, tuple, np.ndarray, Set)
_ARROW_TYPES = {str: pa.string(), int: pa.int64(), float: pa.float64()}
_NO_SETTINGS, _FEW_ROWS = DataConfig(), 16


def to_table(rows: Any, settings: DataConfig = _NO_SETTINGS) -> pa.Table:
    """An Arrow table from a frame, a list of rows or a dict of columns.

    In a dict, a scalar or a single list of ids (`[[1, 2]]`) stands for every row. A model's
    `settings` say which columns are lists, and so whether a dict is one row.
    """
    if isinstance(rows, pa.Table | pa.RecordBatch):
        return pa.table(rows)
    if isinstance(rows, Mapping):
        return _from_columns(rows, settings)
    if hasattr(rows, "iloc") and hasattr(rows, "columns"):
        index = [name for name in rows.index.names if name is not None and name not in rows]
        columns = [*((name, rows.index.get_level_values(name)) for name in index), *rows.items()]
        arrays = [_column(str(name), values, settings) for name, values in columns]
        return pa.table(arrays, names=[str(name) for name, _ in columns])
    if hasattr(rows, "to_arrow") and hasattr(rows, "columns"):
        return rows.to_arrow()
    listed = list(rows) if isinstance(rows, Iterator) else rows
    if isinstance(listed, list | tuple) and all(isinstance(row, Mapping) for row in listed):
        return _from_rows(listed, settings)
    raise DlrmError(
        f"cannot read rows from a {type(rows).__name__}: pass a path, an Arrow table, a pandas "
        "or Polars frame, a dict of columns or a list of dicts"
    )


def merge_spellings(table: pa.Table) -> pa.Table:
    """Makes one column of keys such as `user_id` and `userId`, where no row has both."""
    spellings = defaultdict(list)
    for name in table.column_names:
        spellings[fold(name)].append(name)
    for first, *others in (names for names in spellings.values() if names[1:]):
        columns = [table[name] for name in (first, *others)]
        merged = [c for c in columns if c.null_count < len(c)] or columns[:1]
        if len({column.type for column in merged}) > 1:
            merged = [_spelled(column.to_pylist()) for column in merged]
        column = pc.coalesce(*merged)
        if sum(len(c) - c.null_count for c in merged) == len(column) - column.null_count:
            table = table.set_column(table.column_names.index(first), first, column)
            table = table.drop_columns(others)
    return table


def _from_rows(rows: Sequence[Mapping[Any, Any]], settings: DataConfig) -> pa.Table:
    layouts = dict.fromkeys(map(tuple, rows))
    names = dict.fromkeys(name for keys in layouts or [settings.input_columns()] for name in keys)
    cells = [row.get(name) for name in names for row in rows] if len(rows) < _FEW_ROWS else [()]
    # A request's cost is in its calls, so its cells become one array. `hex_ids` needs their types.
    if all(map(_is_spelled_as_by_arrow, cells)) and not settings.hex_ids:
        text = _spelled(cells)
        columns = [text.slice(n * len(rows), len(rows)) for n in range(len(names))]
    else:
        columns = [_column(str(name), [row.get(name) for row in rows], settings) for name in names]
    table = pa.table(columns, names=list(map(str, names)))
    if len(layouts) < 2:
        return table
    # A key that a row lacks is a missing value, unless some other key stands in its place.
    headers, used = [tuple(map(str, keys)) for keys in layouts], settings.input_columns()
    for _, absent, instead in replaced_columns(headers, used, used):
        raise DlrmError(
            f"a row has no {absent!r}, but has {instead!r} instead. Rename the key, or give "
            f"{absent!r} as None"
        )
    return merge_spellings(table)


def _is_spelled_as_by_arrow(value: object) -> bool:
    """Python and Arrow differ in when and how they write exponents."""
    if type(value) is float:
        return value == 0 or 1e-4 <= abs(value) < 1e10
    return type(value) in (str, int, NoneType)


def _from_columns(columns: Mapping[Any, Any], settings: DataConfig) -> pa.Table:
    lists = {*map(fold, settings.list_columns() + _number_lists(settings))}
    sequences, maps = {*map(fold, settings.sequences)}, _maps(settings)
    varying = {
        name: values
        for name, values in columns.items()
        if not _is_scalar(values) and not (fold(str(name)) in maps and _is_map(values))
    }
    if all(fold(str(n)) in lists and _is_bag(str(n), v, settings) for n, v in varying.items()):
        return _from_rows([columns], settings)
    # pandas' `to_dict()` keys each column by the frame's index.
    index = {key: None for v in varying.values() if isinstance(v, Mapping) for key in v}
    series = [values.index for values in varying.values() if hasattr(values, "iloc")]
    if any(not i.equals(series[0]) and set(i) == set(series[0]) for i in series):
        raise DlrmError("the Series have one index in different orders: pass a DataFrame of them")
    arrays, lengths = {}, {}
    for name, values in columns.items():
        if isinstance(values, Mapping) and name in varying:
            values = [values.get(key) for key in index]
        elif isinstance(values, Set) and fold(str(name)) not in lists - sequences:
            raise DlrmError(f"{name!r} is a set, which has no order to give scores in: use a list")
        elif name in varying and fold(str(name)) in sequences | maps:
            values = list(values) if isinstance(values, Iterator) else values
            _refuse_flat(str(name), values, settings)
        is_lone = name not in varying or isinstance(values, Set)
        array = arrays[str(name)] = _column(str(name), [values] if is_lone else values, settings)
        if not is_lone and not (len(array) == 1 and pa.types.is_nested(array.type)):
            lengths[len(array)] = name
    if len(lengths) > 1:
        found = ", ".join(f"{name!r} has {length}" for length, name in lengths.items())
        raise DlrmError(
            f"the columns differ in length: {found}. One list for every row is written [[1, 2, 3]]"
        )
    rows = next(iter(lengths), 1)
    first = pa.array(np.zeros(rows, np.int32))
    for name in [name for name, array in arrays.items() if len(array) != rows]:
        if fold(name) in sequences:  # So that it is parsed once.
            arrays[name] = pa.DictionaryArray.from_arrays(first, _one_array(arrays[name]))
        else:
            arrays[name] = arrays[name].take(first)
    return pa.table(arrays)


def _one_array(column: pa.Array | pa.ChunkedArray) -> pa.Array:
    return column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column


def _refuse_flat(name: str, values: Any, settings: DataConfig) -> None:
    """One row's history or records would pass for a column wherever their lengths agree."""
    marks = _separators(name, settings)
    items = (value.as_py() if isinstance(value, pa.Scalar) else value for value in values)
    if fold(name) in _maps(settings):
        is_flat = any(map(_is_record, items))
    else:
        is_flat = len(values) > 1 and all(_is_id(item, marks) and spell(item) for item in items)
    if is_flat:
        raise DlrmError(
            f"{name!r} is a flat list of ids. One list for every row is written [[1, 2, 3]], and "
            "a list for each row [[1], [2], [3]]"
        )


def _number_lists(settings: DataConfig) -> list[str]:
    return settings.vector_columns + settings.weights_columns()


def _maps(settings: DataConfig) -> set[str]:
    """The folded names of the lists that hold their own weights."""
    return {fold(name) for name, own in settings.overrides.items() if own.weights_mark}


def _is_map(value: Any) -> bool:
    """From ids to weights. A column that is keyed by its frame's index holds lists, or nothing."""
    if not isinstance(value, Mapping):
        return False
    cells = [cell for cell in value.values() if not _is_missing(cell)]
    is_weight = (isinstance(c, Real) or (isinstance(c, str) and _WORD.fullmatch(c)) for c in cells)
    return not value or (bool(cells) and all(is_weight))


def _is_record(item: Any) -> bool:
    """Such as `{"id": 7, "weight": 0.5}`."""
    is_pair = isinstance(item, Mapping) and len(item) == 2
    return is_pair and sum(bool(WEIGHT_NAME.fullmatch(str(key))) for key in item) == 1


def _is_scalar(value: Any) -> bool:
    return (
        isinstance(value, str | bytes)
        or not isinstance(value, Iterable)
        or getattr(value, "ndim", 1) == 0
    )


def _is_bag(name: str, values: Any, settings: DataConfig) -> bool:
    """Whether these are one row's ids, and not several rows' lists."""
    marks = _separators(name, settings)
    return isinstance(values, _BAGS) and all(_is_id(item, marks) for item in values)


def _is_id(item: Any, marks: set[str]) -> bool:
    if isinstance(item, str):
        return not any(mark in item for mark in marks) and not item.startswith("[")
    return _is_scalar(item) or _is_record(item)


def _separators(name: str, settings: DataConfig) -> set[str]:
    own = (column for column in settings.list_columns() if fold(column) == fold(name))
    return {settings.list_separator, settings.for_column(next(own, name)).list_separator}


def _column(name: str, values: Any, settings: DataConfig) -> pa.Array | pa.ChunkedArray:
    if type(values) is not list:
        if isinstance(values, pa.Array | pa.ChunkedArray):
            return values
        if hasattr(values, "to_arrow"):
            return values.to_arrow()
        if hasattr(values, "__array__") and not hasattr(values, "to_numpy"):
            values = np.asarray(values)
        if getattr(values, "ndim", 0) == 1 and values.dtype != object:
            return _typed(values, None)
        values = list(values)
    kinds = set(map(type, values)) - {NoneType}
    if len(kinds) > 1 or not kinds <= _ARROW_TYPES.keys():
        is_nested = any(issubclass(kind, (*_BAGS, Mapping)) for kind in kinds)
        if is_nested and (typed := _with_numbers(name, values, settings)):
            return typed
        values = list(map(_plain, values))
        kinds = set(map(type, values)) - {NoneType}
    if any(issubclass(kind, _BAGS) for kind in kinds):
        if str in kinds and fold(name) in map(fold, _number_lists(settings)):
            return _spelled(" ".join(map(str, v)) if isinstance(v, _BAGS) else v for v in values)
        marks = "|".join(map(re.escape, _separators(name, settings)))
        bags = (v if isinstance(v, _BAGS) else re.split(marks, spell(v) or "") for v in values)
        return pa.array([list(map(spell, bag)) for bag in bags], pa.list_(pa.string()))
    if len(kinds) > 1:  # Arrow would make them one type, and change some on the way.
        return _spelled(values)
    return _typed(values, _ARROW_TYPES.get(kinds.pop() if kinds else str))


def _with_numbers(name: str, values: list[Any], settings: DataConfig) -> pa.Array | None:
    """Vectors and weighted lists, which keep their types. Other lists become text."""
    is_weighted = fold(name) in _maps(settings)
    if fold(name) in map(fold, settings.list_columns()) and not is_weighted:
        return None
    bags = [None if _is_scalar(v) and _is_missing(v) else v for v in values]
    if is_weighted:
        bags = [list(bag.items()) if isinstance(bag, Mapping) else bag for bag in bags]
    if not all(isinstance(bag, (*_BAGS, NoneType)) and getattr(bag, "ndim", 1) for bag in bags):
        return None
    first = next((item for bag in bags if bag is not None for item in bag), None)
    if isinstance(first, Mapping | list | tuple):
        return _pairs([[] if bag is None else bag for bag in bags])
    if is_weighted or not isinstance(first, Real):
        return None
    try:
        lists = pa.array(bags)
    except (pa.ArrowException, OverflowError, TypeError):
        return None
    items = lists.flatten().to_numpy(zero_copy_only=False)
    is_wanted = fold(name) in map(fold, _number_lists(settings))
    return (
        lists
        if is_wanted or (items.dtype.kind == "f" and (items > np.floor(items)).any())
        else None
    )


def _pairs(bags: list[Any]) -> pa.Array | None:
    """Lists of records, from dicts with the same keys, or from the tuples that pandas has."""
    items = [
        dict(zip(("key", "value"), item, strict=True))
        if isinstance(item, list | tuple) and len(item) == 2
        else item
        for bag in bags
        for item in bag
    ]
    if not all(isinstance(item, Mapping) and item.keys() == items[0].keys() for item in items):
        return None
    if len(keys := list(items[0])) != 2:
        return None
    fields = [_field([item[key] for item in items]) for key in keys]
    records = pa.StructArray.from_arrays(fields, names=list(map(str, keys)))
    return pa.ListArray.from_arrays(np.cumsum([0, *map(len, bags)]), records)


def _field(values: list[Any]) -> pa.Array:
    """Whole weights among fractions stay numbers."""
    if set(map(type, values)) == {int, float}:
        return _typed(values, pa.float64())
    return _column("", values, _NO_SETTINGS)


def _typed(values: Any, kind: pa.DataType | None) -> pa.Array:
    try:
        return pa.array(values, kind, from_pandas=kind is None)
    except (pa.ArrowException, OverflowError, TypeError):  # Such as 20-digit integers.
        return _spelled(values)


def _plain(value: Any) -> Any:
    """None for every library's missing value, and Python's own value for an array or a tensor."""
    if hasattr(value, "__array__") and not isinstance(value, np.generic):
        value = np.asarray(value).tolist()
    return None if _is_missing(value) else value


def _is_missing(value: object) -> bool:
    return not isinstance(value, (str, Mapping, *_BAGS)) and str(value) in (
        "None",
        "nan",
        "NaT",
        "<NA>",
    )


def _spelled(values: Iterable[Any]) -> pa.Array:
    return pa.array(list(map(spell, values)), pa.string())


def spell(value: object) -> str | None:
    """A Python value as a text file would hold it."""
    if type(value) is str:
        return value
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    return None if (own := _plain(value)) is None else str(own)
