"""Reads a block's columns by their roles. Nothing here is fitted, so it serves every command."""

import functools
import logging
import unicodedata
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np
import pyarrow as pa

from dlrm.config import DataConfig
from dlrm.data import cells
from dlrm.data.blocks import Block, Dropped, match_columns
from dlrm.data.frames import text_column, to_table
from dlrm.errors import DlrmError

Result = TypeVar("Result")
Pieces = Callable[[Sequence[str]], list[pa.Array]]
"""Gives the named columns' cells, one column after another, in any number of arrays."""

SECONDS_A_DAY = 86_400
MENDED = "scored with missing values for what is unreadable"
_FIRST_COMBINING_BYTE = 0xCC  # In UTF-8.


class Ids(NamedTuple):
    keys: np.ndarray
    """uint64: the hash of each cell of `text`."""
    text: pa.Array


@dataclass
class Parsed:
    """A block's values, column by column."""

    numbers: np.ndarray
    """float32 [numeric columns, rows], NaN where missing."""
    seconds: np.ndarray
    """float64 [timestamp columns, rows], NaN where missing."""
    singles: Ids
    """[categorical columns, then each timestamp's day; rows]."""
    bags: list[tuple[np.ndarray, Ids]]
    """Each list column's lengths and items."""
    labels: np.ndarray | None
    weights: np.ndarray | None


class BadValueError(DlrmError):
    def __init__(self, problem: str, column: str, rows: np.ndarray) -> None:
        super().__init__(f"{problem}. To skip such rows, set data.skip_bad_rows=true")
        self.problem, self.column, self.rows = problem, column, rows


class Parser:
    """For one source, whose columns may be in any order or letter case."""

    def __init__(
        self, settings: DataConfig, source: str, columns: Sequence[str], labelled: bool
    ) -> None:
        self.settings, self.source = settings, source
        self.label = settings.label if labelled else None
        self.weight = settings.weight if labelled else None
        wanted = [*filter(None, [self.label, self.weight]), *settings.features()]
        self.spelling = match_columns(source, columns, wanted)
        self._negatives: set[float] = set()

    def parse(self, block: Block) -> tuple[Parsed, Block]:
        """The values, and the block less any rows that were skipped.

        Scores must line up with their input, so without labels a bad row stays, as missing values.
        """
        mended = block = block if self.label else block.with_gaps_filled()
        counted = np.zeros(len(block.table), bool)
        while True:
            try:
                return self.parse_strictly(mended), block
            except BadValueError as error:
                if not self.settings.skip_bad_rows:
                    raise
                block.dropped.add(Dropped(0, int((error.rows & ~counted).sum()), error.problem))
                if self.label:
                    mended = block = block.without(error.rows)
                    counted = counted[~error.rows]
                elif mended.table[self.spelling[error.column]].filter(error.rows).null_count:
                    raise  # The column's type is at fault, and not some of its cells.
                else:
                    mended = mended.with_missing(self.spelling[error.column], error.rows)
                    counted |= error.rows

    def parse_strictly(self, block: Block) -> Parsed:
        def pieces(names: Sequence[str]) -> list[pa.Array]:
            return [cells.plain(block.table[self.spelling[name]]) for name in names]

        return self._parse(_Reader(pieces, len(block.table), block.where), block.decimal)

    def parse_rows(self, rows: Sequence[Mapping[str, Any]]) -> Parsed:
        """All the columns of one role become one array, so a lone row costs few calls."""

        def pieces(names: Sequence[str]) -> list[pa.Array]:
            values = [row.get(self.spelling[name]) for name in names for row in rows]
            return [text_column(values, self.settings.list_separator)] if names else []

        def where(row: int) -> str:
            return f"row {row + 1}"

        if not self.settings.hex_ids:  # Only typed columns tell an integer from its digits.
            with suppress(BadValueError):  # Read again below, the blame falls on the right column.
                return self._parse(_Reader(pieces, len(rows), where), ".")
        columns = {name: [row.get(name) for row in rows] for name in self.spelling.values()}
        parsed, block = self.parse(Block(to_table(columns), where))
        for note in block.dropped.notes(MENDED):
            logging.getLogger("dlrm").warning("%s", note)
        return parsed

    def _parse(self, reader: "_Reader", decimal: str) -> Parsed:
        settings = self.settings
        as_numbers = functools.partial(cells.as_numbers, decimal=decimal)
        as_seconds = functools.partial(cells.as_seconds, time_format=settings.time_format)
        labels = self._labels(reader, self.label) if self.label else None
        weights = None
        if self.weight:
            weights = reader.read([self.weight], lambda piece: _weights(as_numbers(piece)))[0]
        with np.errstate(over="ignore"):
            numbers = reader.matrix(settings.numeric, as_numbers, np.float32)
        seconds = reader.matrix(settings.timestamps, as_seconds, np.float64)
        text = reader.read(
            settings.categorical, cells.as_hex if settings.hex_ids else cells.as_text
        )
        if "day" in settings.timestamp_tables and len(seconds):
            text.append(_calendar_days(seconds.ravel()))
        singles = reader.blame(settings.categorical, _hash, text)
        bags = [reader.read([name], self._bag)[0] for name in settings.lists]
        shaped = singles.keys.reshape(len(single_tables(settings)), reader.rows)
        return Parsed(numbers, seconds, Ids(shaped, singles.text), bags, labels, weights)

    def _labels(self, reader: "_Reader", name: str) -> np.ndarray:
        labels = reader.read([name], lambda c: cells.as_labels(c, self.settings.positive))[0]
        self._negatives.update(value for value in (0, -1) if (labels == value).any())
        if len(self._negatives) > 1:
            raise DlrmError(
                f"{self.source}: the label {name!r} holds both 0 and -1. If both mean no click, "
                "set data.positive=1. If one means unknown, remove those rows"
            )
        return np.maximum(labels, 0)

    def _bag(self, column: pa.Array) -> tuple[np.ndarray, Ids]:
        lengths, items = cells.as_lists(column, self.settings.list_separator)

        def count_by_row(mask: np.ndarray) -> np.ndarray:
            owners = np.searchsorted(np.cumsum(lengths), np.flatnonzero(mask), side="right")
            return np.bincount(owners, minlength=len(lengths)).astype(np.int32)

        try:
            ids = _hash([cells.as_text(items)])
        except cells.BadCellsError as bad:
            raise cells.BadCellsError(count_by_row(bad.mask) > 0, bad.problem) from None
        if ids.keys.all():
            return lengths, ids
        filled = ids.keys != 0
        return lengths - count_by_row(~filled), Ids(ids.keys[filled], ids.text.filter(filled))


def single_tables(settings: DataConfig) -> dict[str, str]:
    """The id tables that take one id a row, each with its column."""
    days = settings.timestamps if "day" in settings.timestamp_tables else []
    return {name: name for name in settings.categorical} | {f"{name}:day": name for name in days}


def id_tables(settings: DataConfig) -> dict[str, str]:
    """Every table that has a vocabulary or is hashed, each with its column."""
    return single_tables(settings) | {name: name for name in settings.lists}


@dataclass
class _Reader:
    """Converts columns, and turns a bad cell into a message with its row, column and value."""

    pieces: Pieces
    rows: int
    where: Callable[[int], str]

    def read(self, names: Sequence[str], convert: Callable[[pa.Array], Result]) -> list[Result]:
        return [self.blame(names[n:], convert, piece) for n, piece in enumerate(self.pieces(names))]

    def matrix(
        self, names: Sequence[str], convert: Callable[[pa.Array], np.ndarray], dtype: type
    ) -> np.ndarray:
        values: np.ndarray = np.concatenate([np.empty(0), *self.read(names, convert)], dtype=dtype)
        return values.reshape(len(names), self.rows)

    def blame(self, names: Sequence[str], convert: Callable[[Any], Result], piece: Any) -> Result:
        try:
            return convert(piece)
        except cells.BadCellsError as bad:
            column, row = divmod(int(bad.mask.argmax()), self.rows)
            name = names[column]
            value = repr(self.pieces([name])[0][row].as_py())[:80]
            problem = f"{self.where(row)}, column {name!r}: {value} {bad.problem}"
            raise BadValueError(problem, name, bad.mask.reshape(-1, self.rows)[column]) from None


def _hash(pieces: list[pa.Array]) -> Ids:
    from dlrm.kernels import ids

    text = pieces[0] if len(pieces) == 1 else pa.concat_arrays(pieces or [pa.array([], "string")])
    data, offsets = cells.buffers(text)
    if data[offsets[0] : offsets[-1]].max(initial=0) >= _FIRST_COMBINING_BYTE:
        text = _composed(text)
    keys = ids.hash_cells(*cells.buffers(text))
    cells.refuse(keys == ids.INEXACT_KEY, cells.INEXACT_ID)
    return Ids(keys, text)


def _composed(text: pa.Array) -> pa.Array:
    """In Unicode's NFC, since systems differ on whether an accent is a character of its own."""
    coded = text.dictionary_encode()
    words = [unicodedata.normalize("NFC", word) for word in coded.dictionary.to_pylist()]
    return pa.array(words, pa.string()).take(coded.indices)


def _weights(numbers: np.ndarray) -> np.ndarray:
    cells.refuse(~((numbers >= 0) & (numbers < 1e30)), "is not a weight: a number, 0 or more")
    return numbers.astype(np.float32)


def _calendar_days(seconds: np.ndarray) -> pa.Array:
    missing = np.isnan(seconds)
    days = np.floor(np.where(missing, 0, seconds) / SECONDS_A_DAY).astype(np.int32)
    return cells.as_text(pa.array(days, pa.date32(), mask=missing))
