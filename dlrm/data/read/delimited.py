"""Reads CSV and its kin through Arrow. Every field stays text, so that `007` is not `7`."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from dlrm.config import DataConfig
from dlrm.data.read import text
from dlrm.data.read.block import Block, Chunk, text_schema
from dlrm.data.read.csv_dialect import Dialect
from dlrm.data.read.files import File
from dlrm.errors import DlrmError

TITLES = "title or comment lines"
_QUOTED = rb'"[^"]*+(?:""[^"]*+)*+"'


@dataclass
class DelimitedReader:
    dialect: Dialect
    settings: DataConfig

    @cached_property
    def schema(self) -> pa.Schema:
        return text_schema(self.dialect.columns)

    @cached_property
    def _row(self) -> bytes:
        """Matches a row and its line end, since Arrow does not say where its rows lie."""
        mark = re.escape(self.dialect.delimiter.encode())
        padding = b"" if self.dialect.delimiter == " " else b" *+"
        field = rb'(?:%s%s|(?!%s"))[^%s\r\n]*+' % (padding, _QUOTED, padding, mark)
        return rb"%s(?:%s%s)*+(?:\r\n|\n|\r(?!\Z))" % (field, mark, field)

    def split(self, file: File, columns: Sequence[str]) -> Iterator[Chunk]:
        # A wide file needs larger chunks, or the work per column outweighs the work per cell.
        size = text.CHUNK_BYTES * (1 + len(self.dialect.columns) // 600)
        encoding, start = self.settings.encoding, self.dialect.start
        return text.read_chunks(file, encoding, size, self._last_row_end, start)

    def parse(self, chunks: Sequence[Chunk]) -> Block:
        data, ragged = b"".join(chunk.content for chunk in chunks), []
        delimiter, columns = self.dialect.delimiter, self.dialect.columns

        def set_aside(row: csv.InvalidRow) -> str:
            ragged.append(row)
            return "skip"

        table = csv.read_csv(
            pa.BufferReader(self._without_padded_quotes(data)),
            csv.ReadOptions(column_names=columns, use_threads=False, block_size=len(data) + 1),
            csv.ParseOptions(
                delimiter=delimiter,
                quote_char=self.settings.quoted is not False and '"',
                newlines_in_values=True,
                ignore_empty_lines=False,
                invalid_row_handler=set_aside,
            ),
            csv.ConvertOptions(column_types=self.schema, check_utf8=False),
        )
        places = np.arange(len(table) + len(ragged))
        block = Block(table, chunks, places, decimal=self.settings.decimal or ".")
        if len(places) != sum(chunk.length for chunk in chunks):
            places = self._first_lines(data, block)
        bad = [row for row in ragged if row.text.strip(delimiter + ' \t"')]
        for row in bad:
            found = f"found {row.actual_columns} in {row.text[:80]!r}"
            block.unreadable[places[row.number - 1]] = f"expected {len(columns)} fields, {found}"
        blank, headers = _rows_of(table, [""] * len(columns)), _rows_of(table, columns)
        block.passed_over[TITLES] = int(headers.sum())
        block.passed_over["blank rows"] = int(blank.sum()) + len(ragged) - len(bad)
        block.places = np.delete(places, [row.number - 1 for row in ragged])
        if (unwanted := blank | headers).any():
            block.table, block.places = table.filter(~unwanted), block.places[~unwanted]
        return block

    def _has_quotes(self, data: bytes) -> bool:
        return self.settings.quoted is not False and b'"' in data

    def _last_row_end(self, data: bytes) -> int:
        rows = self._has_quotes(data) and re.match(b"(?:%s)*+" % self._row, data)
        return rows.end() if rows else text.last_line_end(data)

    def _first_lines(self, data: bytes, block: Block) -> np.ndarray:
        """Where each row starts, when quotes make some span several lines.

        Two stray quotes look just the same, and would swallow all the rows between them.
        """
        rows = [row.splitlines() for row in re.findall(self._row, data.removesuffix(b"\n") + b"\n")]
        places = np.cumsum([0, *map(len, rows)])
        mark, marks = self.dialect.delimiter.encode(), len(self.dialect.columns) - 1
        spanning = [n for n, lines in enumerate(rows) if len(lines) > 1]
        odd = [n for n in spanning if np.mean([s.count(mark) == marks for s in rows[n] if s]) > 0.7]
        # Two or three lines may look like rows by chance, in a file that has many such fields.
        odd = [n for n in odd if len(rows[n]) > 3 or len(odd) == len(spanning)]
        if odd and self.settings.quoted is None:
            raise DlrmError(
                f"{block.where(places[odd[0]])}: a quote opens a field that takes in the next "
                f"{len(rows[odd[0]]) - 1:,} line(s), though they look like rows. "
                f"{text.QUOTE_ADVICE}, and otherwise data.quoted=true"
            )
        return places[:-1]

    def _without_padded_quotes(self, data: bytes) -> bytes:
        """Arrow takes a quote after a space for text, so `a, "b"` becomes `a,"b"`."""
        if self.dialect.delimiter == " " or not self._has_quotes(data) or b' "' not in data:
            return data
        field_start = rb"(?<![^%s\r\n])" % re.escape(self.dialect.delimiter.encode())
        return re.sub(rb"%s *+(%s)" % (field_start, _QUOTED), rb"\1", data)


def _rows_of(table: pa.Table, fields: Sequence[str]) -> np.ndarray:
    """Marks the rows that hold just these fields. In a file of one column, every line is data."""
    found = np.full(len(table), table.num_columns > 1)
    for column, field in zip(table.itercolumns(), fields, strict=True):
        if not found.any():
            break
        found &= pc.equal(pc.ascii_trim_whitespace(column), field).to_numpy()
    return found
