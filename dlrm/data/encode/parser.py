"""Reads a block's columns by their roles. Nothing here is fitted, so it serves every command."""

import functools
import itertools
import unicodedata
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from dlrm.config import DataConfig
from dlrm.data.encode.columns import Columns
from dlrm.data.read.block import Block, text_schema
from dlrm.data.schema import column_parsers as cells
from dlrm.data.schema.number_lists import as_vectors, as_weighted_lists, as_weights
from dlrm.data.schema.times import as_seconds
from dlrm.errors import DlrmError

SECONDS_A_DAY = 86_400
MENDED = "scored with missing values for what is unreadable"
_FIRST_COMBINING_BYTE = 0xCC  # In UTF-8.
_JOINED_ROWS = 256
"""In a block of fewer rows, like columns are converted as one array: calls cost more than cells."""
_NO_TEXT, _NOT_READ = pa.array([], pa.string()), np.empty(0, np.float32)

Convert = Callable[[pa.Array], Any]


@dataclass
class Dropped:
    """The lines of input that became no row, or a row with values missing."""

    passed_over: Counter[str] = field(default_factory=Counter)
    bad: int = 0
    first_problem: str = ""

    def add(self, other: "Dropped") -> None:
        self.passed_over = Counter(self.passed_over) + Counter(other.passed_over)
        self.bad += other.bad
        self.first_problem = self.first_problem or other.first_problem

    def notes(self, fate: str = "skipped") -> list[str]:
        notes = [f"{kind} passed over: {n:,}" for kind, n in self.passed_over.items() if n]
        return notes + [f"bad rows {fate}: {self.bad:,}, such as {self.first_problem}"] * (
            self.bad > 0
        )


class Parsed(NamedTuple):
    columns: Columns
    text: list[pa.Array]
    """The ids as text: first all of `columns.ids` end to end, then each list column's items."""
    rows: np.ndarray
    """Which of the block's rows these are."""
    dropped: Dropped
    shared: Collection[str]
    """The sequences that were given once for all rows. Only the first row holds them."""

    def text_of(self, table: int) -> pa.Array:
        singles, rows = self.columns.ids.shape
        return (
            self.text[0].slice(table * rows, rows)
            if table < singles
            else self.text[1 + table - singles]
        )


class _Bags(NamedTuple):
    """One list column."""

    lengths: np.ndarray
    keys: np.ndarray
    text: pa.Array
    weights: np.ndarray | None

    def only(self, kept: np.ndarray) -> "_Bags":
        """With the items that the mask marks."""
        lengths = self.lengths - cells.count_by_row(~kept, self.lengths)
        weights = None if self.weights is None else self.weights[kept]
        return _Bags(lengths, self.keys[kept], self.text.filter(kept), weights)


class _BadColumnError(Exception):
    def __init__(self, column: str, mask: np.ndarray, problem: str) -> None:
        self.column, self.mask, self.problem = column, mask, problem


def single_tables(settings: DataConfig) -> dict[str, str]:
    """The id tables that take one id a row, each with its column."""
    days = settings.timestamps if "day" in settings.timestamp_tables else []
    return {name: name for name in settings.categorical} | {f"{name}:day": name for name in days}


def id_tables(settings: DataConfig) -> dict[str, str]:
    """Every table that has a vocabulary or is hashed, each with its column."""
    return single_tables(settings) | {name: name for name in settings.lists}


def id_columns(settings: DataConfig) -> dict[str, int]:
    """The `id_tables` and then the sequences, each with the number of the table that it reads."""
    numbers = {name: n for n, name in enumerate(id_tables(settings))}
    return numbers | {name: numbers[table] for name, table in settings.sequences.items()}


class Parser:
    def __init__(self, settings: DataConfig, labelled: bool, with_users: bool = False) -> None:
        self.settings = settings
        self.labels = settings.labels if labelled else []
        self.weight = settings.weight if labelled else None
        self.user = settings.user if with_users else None
        named = [*self.labels, self.weight, *settings.input_columns(), self.user]
        self.wanted = list(dict.fromkeys(filter(None, named)))
        self._own = {name: settings.for_column(name) for name in settings.feature_columns()}
        self._as_ids = cells.as_hex if settings.hex_ids else cells.as_text
        self._is_weighted = bool(settings.weighted_lists())
        self._negatives = {name: set[float]() for name in self.labels}

    def parse(
        self,
        block: Block,
        spelling: Mapping[str, str],
        on_bad_column: Callable[[str], object] = lambda _: None,
    ) -> Parsed:
        """Scores must line up with their input, so without labels a bad row stays, as missing."""
        table = block.table
        if not len(block.places):  # There is no row to blame for a column's type.
            table = text_schema(table.column_names).empty_table()
        by_name = dict(zip(table.schema.names, table.columns, strict=True))
        rows = np.arange(len(block.places))
        sequences = () if self.labels else self.settings.sequences
        shared = {n: own for n in sequences if (own := _lone(by_name[spelling[n]])) is not None}
        arrays = {n: cells.plain(shared.get(n, by_name[spelling[n]])) for n in self.wanted}
        is_bad = np.zeros(len(rows), bool)
        if block.unreadable:
            is_bad[np.searchsorted(block.places, list(block.unreadable))] = True
        problem = next(block.problems(), "")
        while True:
            if self.labels and is_bad[rows].any():
                good = ~is_bad[rows]
                arrays, rows = {name: a.filter(good) for name, a in arrays.items()}, rows[good]
            try:
                columns, text = self._convert(arrays, len(rows), block.decimal)
                dropped = Dropped(block.passed_over, int(is_bad.sum()), problem)
                return Parsed(columns, text, rows, dropped, shared.keys())
            except _BadColumnError as bad:
                on_bad_column(bad.column)
                array, first = arrays[bad.column], bad.mask.argmax()
                found = (
                    f"{block.where(block.places[rows[first]])}, column {bad.column!r}: "
                    f"{repr(array[first].as_py())[:80]} {bad.problem}"
                )
                # Where even a missing value is refused, the column's type is at fault.
                is_type = not self.labels and array.filter(bad.mask).null_count
                if is_type or not self.settings.skip_bad_rows:
                    raise DlrmError(
                        f"{found}. To skip such rows, set data.skip_bad_rows=true"
                    ) from None
                problem, is_bad[rows[bad.mask]] = problem or found, True
                others = pa.array(np.arange(len(rows)), mask=bad.mask)
                for name in filter(
                    None, [bad.column, self.settings.own(bad.column).weights_column]
                ):
                    arrays[name] = arrays[name].take(others)

    def _convert(
        self, arrays: Mapping[str, pa.Array], rows: int, decimal: str
    ) -> tuple[Columns, list[pa.Array]]:
        settings, own = self.settings, self._own

        def each(names: Sequence[str], convert: Callable[[str], Convert]) -> Iterator[Any]:
            return (_blaming([name], convert(name), arrays[name]) for name in names)

        def joined(names: Sequence[str], convert: Callable[[str], Convert]) -> Iterator[Any]:
            for _, run in itertools.groupby(names, lambda n: (id(own[n]), arrays[n].type)):
                like = list(run)
                if rows < _JOINED_ROWS:
                    yield _blaming(
                        like, convert(like[0]), pa.concat_arrays([arrays[n] for n in like])
                    )
                else:
                    yield from each(like, convert)

        def matrix(names: Sequence[str], parts: Iterator[np.ndarray], dtype: type) -> np.ndarray:
            with np.errstate(over="ignore"):
                return np.concatenate([[], *parts], dtype=dtype).reshape(len(names), rows)

        def as_numbers(name: str) -> Convert:
            return functools.partial(cells.as_numbers, settings=own.get(name), decimal=decimal)

        def as_labels(name: str) -> Convert:
            if name in settings.regression:
                return lambda column: _targets(cells.as_numbers(column, settings, decimal))
            return functools.partial(self._classes, name)

        each_label = [*each(self.labels, as_labels)] or [_NOT_READ]
        labels = np.stack(each_label) if len(each_label) > 1 else each_label[0]
        weighed = [self.weight] if self.weight else []
        weights = next(each(weighed, lambda n: lambda a: _weights(as_numbers(n)(a))), _NOT_READ)
        numbers = matrix(settings.numeric, joined(settings.numeric, as_numbers), np.float32)
        if names := settings.vector_columns:
            sizes = {name: settings.own(name).vector_length or 0 for name in names}
            vectors = each(names, lambda name: functools.partial(as_vectors, length=sizes[name]))
            numbers = np.ascontiguousarray(np.vstack([numbers, *vectors]))
        times = each(settings.timestamps, lambda n: functools.partial(as_seconds, settings=own[n]))
        seconds = matrix(settings.timestamps, times, np.float64)
        as_ids = self._as_ids
        singles = [_NO_TEXT, *joined(settings.categorical, lambda _: as_ids)]
        if "day" in settings.timestamp_tables and len(seconds):
            singles.append(_calendar_days(seconds.ravel()))
        names = list(single_tables(settings))
        keys, text = _blaming(names, _hash, pa.concat_arrays(singles))
        bags = list(
            each(settings.list_columns(), lambda n: functools.partial(self._bags, n, arrays))
        )
        lengths = np.array([bag.lengths for bag in bags], np.int32).reshape(len(bags), rows)
        items = np.concatenate([keys[:0], *(bag.keys for bag in bags)])
        item_weights = _item_weights(bags) if self._is_weighted else _NOT_READ
        ids = keys.reshape(len(names), rows)
        users = each([self.user] if self.user else [], lambda _: lambda a: _hash(as_ids(a))[0])
        about_rows = labels, weights, next(users, keys[:0]).view(np.int64)
        columns = Columns(
            numbers, seconds, ids, lengths, items, *about_rows, numbers[:0], item_weights
        )
        return columns, [text, *(bag.text for bag in bags)]

    @functools.cached_property
    def _pads(self) -> dict[str, np.ndarray]:
        """The keys of each padded sequence's pads."""
        words = {name: self.settings.own(name).missing for name in self.settings.sequences}
        return {name: _hash(pa.array(own))[0] for name, own in words.items() if own}

    def _classes(self, name: str, column: pa.Array) -> np.ndarray:
        labels = cells.as_labels(column, self.settings.positive)
        if self.settings.is_one_binary:
            cells.refuse(np.isnan(labels), "is a missing label")
        self._negatives[name].update(value for value in (0, -1) if (labels == value).any())
        if len(self._negatives[name]) > 1:
            raise DlrmError(
                f"the label {name!r} holds both 0 and -1. If both mean no click, set "
                "data.positive=1. If one means unknown, remove those rows"
            )
        return np.maximum(labels, 0)

    def _bags(self, name: str, arrays: Mapping[str, pa.Array], column: pa.Array) -> _Bags:
        settings, own, weights = self.settings, self.settings.own(name), None
        marks = self._own[name].list_separator, settings.list_separator
        if is_sequence := name in settings.sequences:  # Its ids must be spelled as its item's are.
            column = cells.without_printing(column)
        if own.weights_mark:
            lengths, items, weights = as_weighted_lists(column, own.weights_mark, *marks)
        else:
            lengths, items = cells.as_lists(column, *marks)
        with cells.blaming_rows(lengths):
            keys, text = _hash((self._as_ids if is_sequence else cells.as_text)(items))
        if other := own.weights_column:
            read = functools.partial(as_weights, separator=marks[0])
            weights = _aligned(
                name, lengths, keys != 0, other, *_blaming([other], read, arrays[other])
            )
        bags = _Bags(lengths, keys, text, weights)
        filled = keys != 0
        if name in self._pads:
            filled &= ~np.isin(keys, self._pads[name])
        bags = bags if filled.all() else bags.only(filled)
        if is_sequence and bags.lengths.max(initial=0) > (most := settings.length_of(name)):
            ends = bags.lengths.cumsum().repeat(bags.lengths)
            return bags.only(ends - np.arange(len(ends)) <= most)
        return bags


def _aligned(
    name: str,
    lengths: np.ndarray,
    filled: np.ndarray,
    other: str,
    counts: np.ndarray,
    weights: np.ndarray,
) -> np.ndarray:
    """A weight for each item, from the `other` column's lists. An empty item need not have one."""
    ids = cells.count_by_row(filled, lengths)
    cells.refuse(counts < ids, f"has more ids than {other!r} has weights")
    if (surplus := (counts != ids) & (counts != lengths)).any():
        raise _BadColumnError(other, surplus, f"has more weights than {name!r} has ids")
    aligned = np.zeros(len(filled), np.float32)
    aligned[filled | (counts == lengths).repeat(lengths)] = weights
    return aligned


def _item_weights(lists: Sequence[_Bags]) -> np.ndarray:
    each = (np.ones(len(own.keys)) if own.weights is None else own.weights for own in lists)
    return np.concatenate(list(each), dtype=np.float32)


def _lone(column: pa.ChunkedArray) -> pa.Array | None:
    """If a dictionary of one value fills the column: that value, and then nulls."""
    if not pa.types.is_dictionary(column.type) or column.null_count or not len(column):
        return None
    if len(values := column.combine_chunks().dictionary) != 1:
        return None
    return pa.concat_arrays([values, pa.nulls(len(column) - 1, values.type)])


def _blaming(names: Sequence[str], convert: Convert, joined: pa.Array) -> Any:
    """Converts these columns' cells, which lie end to end, or says which column has bad ones."""
    try:
        return convert(joined)
    except cells.BadCellsError as bad:
        masks = bad.mask.reshape(len(names), -1)
        first = int(masks.any(axis=1).argmax())
        raise _BadColumnError(names[first], masks[first], bad.problem) from None


def _hash(text: pa.Array) -> tuple[np.ndarray, pa.Array]:
    """Each id's key, and the text that was hashed."""
    from dlrm.kernels import ids

    data, offsets = cells.buffers(text)
    if data[offsets[0] : offsets[-1]].max(initial=0) >= _FIRST_COMBINING_BYTE:
        # Systems differ on whether an accent is a character of its own.
        coded = text.dictionary_encode()
        words = [unicodedata.normalize("NFC", word) for word in coded.dictionary.to_pylist()]
        text = pa.array(words, pa.string()).take(coded.indices)
    keys = ids.hash_cells(*cells.buffers(text))
    cells.refuse(keys == ids.INEXACT_KEY, cells.INEXACT_ID)
    return keys, text


def _targets(numbers: np.ndarray) -> np.ndarray:
    cells.refuse(np.abs(numbers) >= 1e30, "is too large to predict")
    return numbers.astype(np.float32)


def _weights(numbers: np.ndarray) -> np.ndarray:
    cells.refuse(~((numbers >= 0) & (numbers < 1e30)), "is not a weight: a number, 0 or more")
    return numbers.astype(np.float32)


def _calendar_days(seconds: np.ndarray) -> pa.Array:
    missing = np.isnan(seconds)
    days = np.floor(np.where(missing, 0, seconds) / SECONDS_A_DAY).astype(np.int32)
    return cells.as_text(pa.array(days, pa.date32(), mask=missing))
