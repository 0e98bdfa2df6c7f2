"""Reads cells that hold several numbers: vectors, and lists of ids with their weights."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dlrm.data.read.frames import WEIGHT_NAME
from dlrm.data.schema import column_parsers as cells

_SPARK_FIELDS = {"type", "size", "indices", "values"}
_SPARK_SPARSE = 0
_NO_WEIGHT = "has a weight that is not a finite number"


def is_spark_vector(kind: pa.DataType) -> bool:
    """In JSON, a dense one has no size or indices."""
    return pa.types.is_struct(kind) and {"type", "values"} <= {*kind.names} <= _SPARK_FIELDS


def is_weighted_list(column: pa.Array) -> bool:
    """A map from ids to numbers, or a list of records of an id and a number."""
    if not _holds_pairs(column.type):
        return False
    place, fields = _weight_field(column.type), column.flatten().flatten()
    ids, weights = fields[1 - place], fields[place]
    if pa.types.is_string(weights.type):  # As values of mixed types are read.
        is_named = WEIGHT_NAME.fullmatch(column.type.value_type[place].name)
        weights = (is_named and cells.cast_text(weights, pa.float64())) or weights
    return _is_number(weights.type) and not pa.types.is_nested(ids.type)


def vector_lengths(column: pa.Array) -> np.ndarray:
    """0 for a missing vector."""
    if not is_spark_vector(column.type):
        return _split(column)[0]
    is_sparse = _spark_numbers(column, "type") == _SPARK_SPARSE
    sizes = np.nan_to_num(_spark_numbers(column, "size"))
    return np.where(is_sparse, sizes, _split(_spark_field(column, "values"))[0]).astype(np.int64)


def as_vectors(column: pa.Array, length: int) -> np.ndarray:
    """float32 [length, cells], with NaN for missing."""
    is_spark = is_spark_vector(column.type)
    counts, items = _split(_spark_field(column, "values") if is_spark else column)
    lengths = vector_lengths(column) if is_spark else counts
    if (is_odd := (lengths != 0) & (lengths != length)).any():
        problem = f"has {lengths[is_odd][0]:,} values, but this column's vectors have {length:,}"
        raise cells.BadCellsError(is_odd, problem)
    values = _numbers(counts, items, "is not a vector of numbers")
    vectors = np.full((len(column), length), np.nan, np.float32)
    if is_spark:
        vectors[lengths > 0] = 0
        vectors[np.arange(len(column)).repeat(counts), _spark_places(column, counts, length)] = (
            values
        )
    else:
        vectors[lengths > 0] = values.reshape(-1, length)
    return vectors.T


def as_weights(column: pa.Array, separator: str) -> tuple[np.ndarray, np.ndarray]:
    """Each cell's length, and all their weights end to end."""
    lengths, items = _split(column, separator)
    return lengths, _weights(lengths, items)


def as_weighted_lists(
    column: pa.Array, mark: str, separator: str, also: str
) -> tuple[np.ndarray, pa.Array, np.ndarray]:
    """As `as_lists`, and then each id's weight. In text, that follows the id's last `mark`."""
    if pa.types.is_struct(column.type):
        column = cells.plain(_as_map(column))
    if _holds_pairs(column.type):
        place = _weight_field(column.type)
        lengths, pairs = cells.as_lists(column, separator, also)
        ids, weights = (cells.plain(pairs.flatten()[n]) for n in (1 - place, place))
        return lengths, ids, _weights(lengths, weights)
    if not cells.is_list(column.type):
        column = _unbrace(_without_placeholders(cells.as_text(column)), mark, separator)
    lengths, items = _filled(*cells.as_lists(column, separator, also))
    with cells.blaming_rows(lengths):
        parts = pc.split_pattern(cells.as_text(items), mark, max_splits=1, reverse=True)
        is_bare = pc.list_value_length(parts).to_numpy() < 2
        cells.refuse(is_bare, f"has an id without {mark!r} and a weight after it")
    return lengths, parts.flatten()[::2], _weights(lengths, parts.flatten()[1::2])


def without_weights(text: pa.Array, mark: str) -> pa.Array:
    """What the cells would be as plain lists."""
    plain = _unbrace(text, mark, "|")
    return pc.replace_substring_regex(plain, rf"{re.escape(mark)}[-+]?[\d.]+([eE][-+]?\d+)?", "")


def _split(column: pa.Array, separator: str = "|") -> tuple[np.ndarray, pa.Array]:
    """In text, numbers may stand in brackets, and between commas, semicolons or spaces."""
    if not cells.is_list(column.type):
        text = cells.without_numpy_types(cells.as_text(column))
        text = _without_placeholders(pc.ascii_trim(text, " \t\r\n[](){}"))
        for mark in separator, ";":
            text = pc.replace_substring(text, mark, "|")
        # Beside another mark, a comma would be a decimal one, and must not split a number.
        marked, others = (pc.replace_substring(text, mark, " ") for mark in "|,")
        column = pc.ascii_split_whitespace(
            pc.if_else(pc.match_substring(text, "|"), marked, others)
        )
    return _filled(*cells.as_lists(column, "", ""))


def _without_placeholders(text: pa.Array) -> pa.Array:
    return pc.if_else(pc.match_substring_regex(text, cells.PLACEHOLDER), "", text)


def _filled(lengths: np.ndarray, items: pa.Array) -> tuple[np.ndarray, pa.Array]:
    """Without the empty items that splitting text leaves."""
    if pa.types.is_string(items.type) or pa.types.is_large_string(items.type):
        is_empty = pc.equal(pc.ascii_trim_whitespace(items), "").fill_null(False)
        if (mask := is_empty.to_numpy(zero_copy_only=False)).any():
            return lengths - cells.count_by_row(mask, lengths), items.filter(~mask)
    return lengths, items


def _numbers(lengths: np.ndarray, items: pa.Array, problem: str) -> np.ndarray:
    with cells.blaming_rows(lengths, problem), np.errstate(over="ignore"):
        if pa.types.is_floating(items.type):
            return items.to_numpy(zero_copy_only=False).astype(np.float32, copy=False)
        if not _is_number(items.type):  # NumPy prints a long array with its middle left out.
            cells.refuse(pc.equal(cells.as_text(items), "...").to_numpy(zero_copy_only=False), "")
        return cells.as_numbers(items).astype(np.float32)


def _weights(lengths: np.ndarray, items: pa.Array) -> np.ndarray:
    weights = _numbers(lengths, items, _NO_WEIGHT)
    with cells.blaming_rows(lengths):
        cells.refuse(~np.isfinite(weights), _NO_WEIGHT)
    return weights


def _is_number(kind: pa.DataType) -> bool:
    return pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_decimal(kind)


def _holds_pairs(kind: pa.DataType) -> bool:
    return cells.is_list(kind) and pa.types.is_struct(kind.value_type) and len(kind.value_type) == 2


def _weight_field(kind: pa.DataType) -> int:
    """Which of a pair's two fields is the weight: by name, else by type, else the second."""

    def likeness(field: pa.Field) -> tuple[bool, ...]:
        is_named = bool(WEIGHT_NAME.fullmatch(field.name))
        return is_named, _is_number(field.type), pa.types.is_floating(field.type)

    first, second = map(likeness, kind.value_type)
    return int(second >= first)


def _as_map(records: pa.Array) -> pa.Array:
    """Arrow reads JSON's `{"a": 0.5}` as a record, with a field for each id of any row."""
    fields = records.flatten()
    is_there = np.array([field.is_valid().to_numpy(zero_copy_only=False) for field in fields])
    is_there = is_there.reshape(len(fields), len(records))
    rows, places = np.nonzero(is_there.T)
    text = pa.concat_arrays(
        [pa.array([], pa.string()), *(cells.as_written(f, "|") for f in fields)]
    )
    ids = pa.array(records.type.names, pa.string()).take(places)
    offsets = np.append(0, is_there.sum(axis=0).cumsum())
    return pa.MapArray.from_arrays(offsets, ids, text.take(places * len(records) + rows))


def _unbrace(text: pa.Array, mark: str, separator: str) -> pa.Array:
    """Maps as programs write them, `{'a': 0.5, 'b': 2}`, as the list `a:0.5|b:2`."""
    is_map = pc.match_substring_regex(text, r"(?s)^\{.*:.*\}$")
    if not pc.any(is_map).as_py():
        return text
    mark, separator = (each.replace("\\", "\\\\") for each in (mark, separator))
    entry = r"""['"]?:\s*([-+.\w]+)(,\s*['"]?|\}$)"""
    joined = pc.replace_substring_regex(text, entry, rf"{mark}\1{separator}")
    return pc.if_else(is_map, pc.replace_substring_regex(joined, r"""^\{['"]?""", ""), text)


def _spark_field(column: pa.Array, name: str) -> pa.Array:
    return pc.struct_field(column, name) if name in column.type.names else pa.nulls(len(column))


def _spark_numbers(column: pa.Array, name: str) -> np.ndarray:
    return cells.as_numbers(_spark_field(column, name))


def _spark_places(column: pa.Array, counts: np.ndarray, length: int) -> np.ndarray:
    """Where in its vector each of the stored values belongs."""
    problem = "is a sparse vector whose indices do not fit its values and size"
    is_sparse = _spark_numbers(column, "type") == _SPARK_SPARSE
    given, indices = _split(_spark_field(column, "indices"))
    cells.refuse(given != counts * is_sparse, problem)
    places = np.arange(counts.sum())
    places -= (counts.cumsum() - counts).repeat(counts)
    own = _numbers(given, indices, problem)
    with cells.blaming_rows(given):
        cells.refuse(~((own >= 0) & (own < length)), problem)
    places[is_sparse.repeat(counts)] = own
    return places
