"""Reads one column's cells as ids, lists, numbers, times or labels, whatever their Arrow type."""

import math
import re
from collections.abc import Callable
from datetime import UTC, datetime

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

MISSING_WORDS = ("", "na", "n/a", "nan", "nat", "null", "none", "?", "-", r"\n", "#n/a", "<na>")
INEXACT_ID = (
    "is an id stored as a float too large to be exact, so different ids may have merged. "
    "Export the column as text or as integers"
)
THOUSANDS_POINTS = r"^-?[1-9]\d{0,2}(\.\d{3})+(,\d+)?$"
_TRUTH = {"true": 1.0, "yes": 1.0, "t": 1.0, "y": 1.0, "false": 0, "no": 0, "f": 0, "n": 0}
_HEX_PAIRS = np.frombuffer(bytes(range(256)).hex().encode(), np.uint16)
_LAST_SECOND = 253_402_300_799  # of the year 9999


class BadCellsError(Exception):
    """Cells that do not hold what their column's role needs."""

    def __init__(self, mask: np.ndarray, problem: str) -> None:
        self.mask, self.problem = mask, problem


def refuse(mask: np.ndarray, problem: str) -> None:
    if mask.any():
        raise BadCellsError(mask, problem)


def is_list(kind: pa.DataType) -> bool:
    return isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def plain(column: pa.Array | pa.ChunkedArray) -> pa.Array:
    """One array, without dictionary encoding."""
    if isinstance(column, pa.ChunkedArray):
        column = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    if isinstance(column, pa.ExtensionArray):
        return column.storage
    if pa.types.is_dictionary(column.type):
        words = column.dictionary
        words = words.cast(pa.string()) if pa.types.is_string_view(words.type) else words
        return words.take(column.indices)
    return column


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
        raise BadCellsError(np.ones(len(cells), bool), problem)
    elif cells.type != pa.string():
        try:
            cells = cells.cast(pa.string())
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError):  # Such as bytes that are not text.
            cells = pa.array(map(spell, cells.to_pylist()), pa.string())
    return cells.fill_null("") if cells.null_count else cells


def spell(value: object) -> str:
    """A Python value as a text file would hold it."""
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    text = str(value)
    return "" if not isinstance(value, str) and text in ("None", "nan", "NaT", "<NA>") else text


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


def as_lists(cells: pa.Array, separator: str) -> tuple[np.ndarray, pa.Array]:
    """Each cell's length, and all their items end to end."""
    if not is_list(cells.type):
        cells = pc.split_pattern(_unbracket(as_text(cells), separator), separator)
    lengths = pc.list_value_length(cells).fill_null(0).to_numpy().astype(np.int32)
    return lengths, plain(cells.flatten())


def _unbracket(text: pa.Array, separator: str) -> pa.Array:
    """Lists as pandas and JSON write them, `['a', 'b']` or `[1 2]`, joined by the separator."""
    if not pc.any(pc.starts_with(text, "[")).as_py():
        return text
    joint = separator.replace("\\", "\\\\")
    inner = pc.replace_substring_regex(text, r"""^\[['"]?|['"]?\]$""", "")
    words = pc.replace_substring_regex(inner, r"""['"],?\s*['"]""", joint)
    numbers = pc.replace_substring_regex(inner, r"[,\s]+", joint)
    joined = pc.if_else(pc.match_substring_regex(text, r"""^\[['"]"""), words, numbers)
    return pc.if_else(pc.match_substring_regex(text, r"(?s)^\[.*\]$"), joined, text)


def as_numbers(cells: pa.Array, decimal: str = ".") -> np.ndarray:
    """float64, with NaN for missing."""
    if pa.types.is_integer(cells.type) or pa.types.is_floating(cells.type):
        return cells.to_numpy(zero_copy_only=False).astype(np.float64, copy=False)
    text = as_text(cells)
    if decimal == "." and (numbers := _cast(text, pa.float64())) is not None:
        return numbers.to_numpy(zero_copy_only=False)
    return _read_each(
        text,
        _number if decimal == "." else _number_with_comma,
        f"is not a number. Numbers have no units or thousands marks, and {decimal!r} as their "
        "decimal mark (data.decimal). If the column holds ids, put it in data.categorical",
    )


def as_seconds(cells: pa.Array, time_format: str | None = None) -> np.ndarray:
    """float64 seconds since 1970, with NaN for missing. A time without a zone is taken as UTC."""
    if pa.types.is_timestamp(cells.type) or pa.types.is_date(cells.type):
        micros = cells.cast(pa.timestamp("us"), safe=False).cast(pa.int64())
        seconds = as_numbers(micros) / 1e6
    elif time_format is None and pa.types.is_primitive(cells.type):
        seconds = unix_seconds(as_numbers(cells))
    else:
        seconds = _text_seconds(as_text(cells), time_format)
    refuse(np.abs(seconds) > _LAST_SECOND, "is outside the years 1 to 9999")
    return seconds


def unix_seconds(numbers: np.ndarray) -> np.ndarray:
    """Seconds, from seconds, milliseconds, microseconds or nanoseconds as their size says."""
    return numbers / 1000.0 ** np.searchsorted([1e11, 1e14, 1e17], np.abs(numbers))


def formatted_time(word: str, time_format: str) -> datetime:
    """`strptime`, which alone would find a date in many a Unix time."""
    digits = word.removesuffix(".0")
    if not digits.isdigit():
        return datetime.strptime(word, time_format)
    time = datetime.strptime(digits, time_format)
    if time.year < 1900 or int(time.strftime(time_format)) != int(digits):
        raise ValueError(word)
    return time


def _text_seconds(text: pa.Array, time_format: str | None) -> np.ndarray:
    if time_format is None:
        if (numbers := _cast(text, pa.float64())) is not None:
            return unix_seconds(as_numbers(numbers))
        for kind in pa.timestamp("us"), pa.timestamp("us", "UTC"):
            if (times := _cast(text, kind)) is not None:
                return as_seconds(times)

    def read(word: str) -> float:
        try:
            time = formatted_time(word, time_format or "")
        except ValueError:
            # Beside a format, a few digits are a bad date rather than a day in 1970.
            if word.replace(".", "", 1).isdigit() and (not time_format or float(word) >= 1e8):
                return float(unix_seconds(np.array(float(word))))
            time = datetime.fromisoformat(word.removesuffix(" UTC"))
        return time.replace(tzinfo=time.tzinfo or UTC).timestamp()

    problem = "is not a time. Write it as 2024-01-31 13:45:00, or describe it in data.time_format"
    return _read_each(text, read, problem)


def as_labels(cells: pa.Array, positive: str | None) -> np.ndarray:
    """1 for a click, and 0 or -1 for none."""

    def spelling(word: str) -> str | float:
        word = word.strip().lower().removesuffix(".")
        try:
            return float(_TRUTH.get(word, word))
        except ValueError:
            return word

    def read(word: str) -> float:
        label = spelling(word)
        if positive is not None:
            return label == spelling(positive)
        if label not in (1, 0, -1):
            raise ValueError(word)
        return float(label)

    problem = (
        "is not a label: 0 or 1, -1 or 1, true or false, yes or no. For other labels, name the "
        "one that counts as a click in data.positive"
    )
    labels = _read_each(as_text(cells), read, problem)
    refuse(np.isnan(labels), "is a missing label")
    return labels.astype(np.float32)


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


def _cast(text: pa.Array, kind: pa.DataType) -> pa.Array | None:
    """Arrow's fast reading, with empty cells as nulls, or None where some cell needs more care."""
    data, offsets = buffers(text)
    text = _strings(offsets[1:] != offsets[:-1], offsets, data)
    try:
        if len(text) > 256:  # Arrow is slow to fail on many cells, so try a few first.
            text.slice(0, 32).cast(kind)
        return text.cast(kind)
    except pa.ArrowInvalid:
        return None


def _read_each(text: pa.Array, read: Callable[[str], float], problem: str) -> np.ndarray:
    """Applies `read` to each distinct value that is not missing."""
    coded = text.dictionary_encode()
    words = coded.dictionary.to_pylist()
    values, bad = np.full(len(words), math.nan), np.zeros(len(words), bool)
    for n, word in enumerate(map(str.strip, words)):
        try:
            if word.lower() not in MISSING_WORDS:
                values[n] = read(word)
        except ValueError:
            bad[n] = True
    codes = coded.indices.to_numpy()
    refuse(bad[codes], problem)
    return values[codes]
