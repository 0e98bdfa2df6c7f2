"""Reads one column's cells as ids, lists, numbers or labels, whatever their Arrow type."""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dlrm.config import DataConfig
from dlrm.data.read.frames import spell

# Also a run of marks, such as `?` or dashes, and a spreadsheet's errors.
PLACEHOLDER = (
    r"(?i)^(n[./]?a\.?|nan|nat|[(<]?(null|none|na)[)>]?|nil|\\n|unknown|missing|undefined"
    r"|[-?.*_/ \x{2010}-\x{2015}\x{2212}\x{2026}]*|#(n/a|div/0!|value!|num!|null!|ref!))$"
)
INEXACT_ID = (
    "is an id stored as a float too large to be exact, so different ids may have merged. "
    "Export the column as text or as integers"
)
THOUSANDS_POINTS = r"^-?[1-9]\d{0,2}(\.\d{3})+(,\d+)?$"
_TRUTH = {"true": 1.0, "yes": 1.0, "t": 1.0, "y": 1.0, "false": 0, "no": 0, "f": 0, "n": 0}
_HEX_PAIRS = np.frombuffer(bytes(range(256)).hex().encode(), np.uint16)
_PLAIN_NUMBER = r"^-?(\d+\.?\d*|\.\d+)([eE][-+]?\d{1,2})?$"
# Any other item matches last and whole, so that nothing within it is changed.
_PRINTED_ITEM = (
    r"(?:None|null|nan)(?:[,\s]+|(\])$)|(-?\d+)\.([\s\]])"
    r"""|('[^']*'|"[^"]*"|[^\s,\[\]]+)"""
)
_UNITS_A_SECOND = {"s": 1, "ms": 1e3, "us": 1e6, "ns": 1e9}


class BadCellsError(Exception):
    """Cells that do not hold what their column's role needs."""

    def __init__(self, mask: np.ndarray, problem: str) -> None:
        self.mask, self.problem = mask, problem


def refuse(mask: np.ndarray, problem: str) -> None:
    if mask.any():
        raise BadCellsError(mask, problem)


def count_by_row(mask: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """How many marked items each of the lists has, which lie end to end."""
    owners = np.searchsorted(np.cumsum(lengths), np.flatnonzero(mask), side="right")
    return np.bincount(owners, minlength=len(lengths)).astype(np.int32)


@contextmanager
def blaming_rows(lengths: np.ndarray, problem: str = "") -> Iterator[None]:
    """Turns bad items into the bad lists that hold them."""
    try:
        yield
    except BadCellsError as bad:
        raise BadCellsError(count_by_row(bad.mask, lengths) > 0, problem or bad.problem) from None


def is_list(kind: pa.DataType) -> bool:
    return isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def plain(column: pa.Array | pa.ChunkedArray) -> pa.Array:
    """One array, without dictionary encoding, and of a type that rows can be taken from."""
    if isinstance(column, pa.ChunkedArray):
        column = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    if isinstance(column, pa.ExtensionArray):
        return column.storage
    if isinstance(column, pa.MapArray):
        return column.cast(pa.list_(column.type.field(0)))
    if isinstance(column, pa.DictionaryArray):
        return plain(column.dictionary).take(column.indices)
    return column.cast(pa.string()) if isinstance(column, pa.StringViewArray) else column


def buffers(text: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """A string array's bytes and offsets."""
    _, offsets, data = text.buffers()
    width = np.int64 if pa.types.is_large_string(text.type) else np.int32
    return (
        np.frombuffer(memoryview(data or b"").toreadonly(), np.uint8),
        np.frombuffer(memoryview(offsets).toreadonly(), width)[text.offset :][: len(text) + 1],
    )


def as_text(cells: pa.Array) -> pa.Array:
    """Strings without nulls. A whole number reads the same from an integer or a float."""
    if pa.types.is_floating(cells.type):
        values = cells.to_numpy(zero_copy_only=False)
        exact = 2.0 ** (np.finfo(values.dtype).nmant + 1)
        refuse(np.abs(values) >= exact, INEXACT_ID)
        whole = values == np.floor(values)
        integers = pa.array(np.where(whole, values, 0).astype(np.int64)).cast(pa.string())
        cells = pc.if_else(whole, integers, pa.array(values, from_pandas=True).cast(pa.string()))
    elif pa.types.is_nested(cells.type):
        problem = f"is a {cells.type}, not one value. Put the column in data.lists or data.ignore"
        refuse(np.ones(len(cells), bool), problem)
        cells = pa.array([], pa.string())
    elif cells.type != pa.string():
        cells = as_written(cells, "")
    return cells.fill_null("") if cells.null_count else cells


def as_hex(cells: pa.Array) -> pa.Array:
    """Like `as_text`, but stored numbers become 8 hexadecimal digits."""
    if not pa.types.is_integer(cells.type) and not pa.types.is_floating(cells.type):
        return as_text(cells)
    numbers = as_numbers(cells)
    missing = np.isnan(numbers)
    fits = (numbers >= -(2**31)) & (numbers < 2**32) & (numbers == np.floor(numbers))
    refuse(~fits & ~missing, "is not a 32-bit integer, as data.hex_ids needs")
    return as_text(hex_text(np.where(missing, 0, numbers).astype(np.int64), missing))


def hex_text(integers: np.ndarray, missing: np.ndarray) -> pa.Array:
    digits = _HEX_PAIRS.take(integers.astype(">u4").view(np.uint8))
    return _strings(~missing, np.arange(0, 8 * len(integers) + 1, 8, dtype=np.int32), digits)


def as_lists(cells: pa.Array, separator: str, also: str) -> tuple[np.ndarray, pa.Array]:
    """Each cell's length, and all their items end to end. Either mark joins items."""
    if not is_list(cells.type):
        text = _unbracket(as_text(cells), separator)
        text = text if also == separator else pc.replace_substring(text, also, separator)
        cells = pc.split_pattern(text, separator)
    lengths = pc.list_value_length(cells).fill_null(0).to_numpy().astype(np.int32)
    return lengths, plain(cells.flatten())


def without_printing(cells: pa.Array) -> pa.Array:
    """Lists as Python prints them, less what a lone id lacks: types, final points and nulls."""
    if not pa.types.is_string(cells.type) and not pa.types.is_large_string(cells.type):
        return cells
    is_cut = pc.match_substring_regex(cells, r"^\[(\s*\S+\s){3}\s*\.\.\.\s").fill_null(False)
    problem = "has lost its middle, as when NumPy prints a long array. Save the log as Parquet"
    refuse(is_cut.to_numpy(zero_copy_only=False), problem)
    is_odd = pc.match_substring_regex(cells, r"(?s)^\[.*(np\.|None|null|nan|\d\.[\s\]])")
    if not pc.any(is_odd).as_py():
        return cells
    text = pc.replace_substring_regex(without_numpy_types(cells), _PRINTED_ITEM, r"\1\2\3\4")
    return pc.if_else(is_odd, pc.replace_substring_regex(text, r"[,\s]+\]$", "]"), cells)


def without_numpy_types(text: pa.Array) -> pa.Array:
    return pc.replace_substring_regex(text, r"np\.\w+\(('[^']*'|[^()]*)\)", r"\1")


def _unbracket(text: pa.Array, separator: str) -> pa.Array:
    """Lists as programs write them, `['a', 'b']`, `[1 2]` or `{a,b}`, joined by the separator."""
    if not any(pc.any(pc.starts_with(text, bracket)).as_py() for bracket in "[{("):
        return text
    joint, replace = separator.replace("\\", "\\\\"), pc.replace_substring_regex
    inner = replace(text, r"""^[\[{(]['"]?|['"]?,?[\]})]$""", "")
    words = replace(inner, r"""['"],?\s*['"]""", joint)
    bare = inner if separator == "," else replace(inner, r"[,\s]+", joint)
    joined = pc.if_else(pc.match_substring_regex(text, r"""^.['"]"""), words, bare)
    is_list = pc.match_substring_regex(text, r"(?s)^(\[.*\]|\{[^|]*\}|\(([^|]*,[^|]*)?\))$")
    return pc.if_else(is_list, joined, text)


def as_numbers(
    cells: pa.Array, settings: DataConfig | None = None, decimal: str = "."
) -> np.ndarray:
    """float64, with NaN for missing."""
    if pa.types.is_duration(cells.type) and settings:
        per_second = _UNITS_A_SECOND[settings.duration_unit or cells.type.unit]
        return as_numbers(cells.cast(pa.int64())) / (_UNITS_A_SECOND[cells.type.unit] / per_second)
    if pa.types.is_integer(cells.type) or pa.types.is_floating(cells.type):
        return cells.to_numpy(zero_copy_only=False).astype(np.float64, copy=False)
    text, missing = as_text(cells), settings.missing if settings else []
    problem = (
        f"is not a number. Numbers have no units or thousands marks, and {decimal!r} as their "
        "decimal mark (data.decimal). If the value stands for a missing one, list it in "
        "data.missing. If the column holds ids, put it in data.categorical or data.lists"
    )
    if decimal != ".":
        return read_each(text, _number_with_comma, problem, missing)
    numbers, rest = split_numbers(text, missing)
    if rest is None:
        return numbers
    return np.where(np.isnan(numbers), read_each(rest, _number, problem, missing), numbers)


def split_numbers(text: pa.Array, missing: Sequence[str]) -> tuple[np.ndarray, pa.Array | None]:
    """The numbers that Arrow reads, with NaN for the other cells; and those, if there are any."""
    if not missing and (numbers := cast_text(text, pa.float64())) is not None:
        return as_numbers(numbers), None
    text = pc.ascii_trim_whitespace(text)
    is_plain = pc.and_not(pc.match_substring_regex(text, _PLAIN_NUMBER), is_among(text, missing))
    numbers = pc.if_else(is_plain, text, None).cast(pa.float64())
    return as_numbers(numbers), pc.if_else(is_plain, "", text)


def is_among(text: pa.Array, words: Sequence[str]) -> pa.Array:
    return pc.is_in(text, pa.array(words, pa.string()))


def as_labels(cells: pa.Array, positive: str | None) -> np.ndarray:
    """1 for a click, 0 or -1 for none, and NaN for missing."""

    def meaning(word: str) -> str | float:
        word = word.strip().lower().removesuffix(".")
        try:
            return float(_TRUTH.get(word, word))
        except ValueError:
            return word

    def read(word: str) -> float:
        label = meaning(word)
        if positive is None and label in (1, 0, -1):
            return float(label)
        # Beside a word for a click, a 1 is more likely a click spelled otherwise than none.
        if positive is None or (label == 1 and isinstance(meaning(positive), str)):
            raise ValueError(word)
        return label == meaning(positive)

    problem = (
        "is not a label: 0 or 1, -1 or 1, true or false, yes or no. For other labels, name the "
        "one that counts as a click in data.positive. For a number or a rate, use --regression"
        if positive is None
        else f"looks like a click, but data.positive is {positive!r}"
    )
    return read_each(as_text(cells), read, problem, []).astype(np.float32)


def _number(word: str) -> float:
    if "_" in word:
        raise ValueError(word)
    return float({"true": 1, "false": 0}.get(word.lower(), word.replace("\N{MINUS SIGN}", "-")))


def _number_with_comma(word: str) -> float:
    if "." in word and not re.match(THOUSANDS_POINTS, word):
        raise ValueError(word)
    return _number(word.replace(".", "").replace(",", "."))


def _strings(present: np.ndarray, offsets: np.ndarray, data: np.ndarray) -> pa.Array:
    parts = [np.packbits(present, bitorder="little"), offsets, data]
    return pa.Array.from_buffers(pa.string(), len(present), [pa.py_buffer(p) for p in parts])


def cast_text(text: pa.Array, kind: pa.DataType) -> pa.Array | None:
    """Arrow's fast reading, with empty cells as nulls, or None where some cell needs more care."""
    data, offsets = buffers(text)
    text = _strings(offsets[1:] != offsets[:-1], offsets, data)
    try:
        if len(text) > 256:  # Arrow is slow to fail on many cells, so try a few first.
            text.slice(0, 32).cast(kind)
        return text.cast(kind)
    except pa.ArrowInvalid:
        return None


def read_each(
    text: pa.Array, read: Callable[[str], float], problem: str, missing: Sequence[str]
) -> np.ndarray:
    """Applies `read` to each distinct value that is no placeholder."""
    coded = text.dictionary_encode()
    words = pc.utf8_trim_whitespace(coded.dictionary)
    values, bad = np.full(len(words), math.nan), np.zeros(len(words), bool)
    placeholders = pc.match_substring_regex(words, PLACEHOLDER).to_pylist()
    for n, word in enumerate(words.to_pylist()):
        try:
            if not placeholders[n] and word not in missing:
                values[n] = read(word)
        except ValueError:
            bad[n] = True
    codes = coded.indices.to_numpy()
    refuse(bad[codes], problem)
    return values[codes]


def as_written(column: pa.Array | pa.ChunkedArray, list_separator: str) -> pa.Array:
    """Any column as the text of a file, with its nulls."""
    cells = plain(column)
    try:
        if is_list(cells.type):
            return pc.binary_join(cells.cast(pa.list_(pa.string())), list_separator)
        return cells.cast(pa.string())
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError, pa.ArrowTypeError):  # Such as records.
        return pa.array(map(spell, cells.to_pylist()), pa.string())
