"""Reads CSV and its kin. Every field stays text, so that `007` is not `7`."""

import functools
import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from dlrm.config import DataConfig
from dlrm.data.blocks import Block, Dropped
from dlrm.data.layout import find_layout
from dlrm.data.text import CHUNK_BYTES, QUOTED, Chunk, read_chunks, row_pattern
from dlrm.errors import DlrmError


class DelimitedFile:
    def __init__(self, path: Path, settings: DataConfig, expected: Sequence[str]) -> None:
        self.path, self.name, self.settings = path, str(path), settings
        self.delimiter, self.columns, self.start, self.titles = find_layout(
            path, settings, expected
        )
        # A wide file needs larger chunks, or the work per column outweighs the work per cell.
        self._chunk_bytes = CHUNK_BYTES * (1 + len(self.columns) // 600)
        self._as_text = csv.ConvertOptions(
            column_types=dict.fromkeys(self.columns, pa.string()), check_utf8=False
        )

    def blocks(self, columns: Sequence[str]) -> Iterator[Callable[[], Block]]:
        encoding = self.settings.encoding
        chunks = read_chunks(self.path, encoding, self.delimiter, self.start, self._chunk_bytes)
        for n, chunk in enumerate(chunks):
            yield functools.partial(self._parse, chunk, 0 if n else self.titles)

    def _parse(self, chunk: Chunk, titles: int) -> Block:
        if not chunk.data.isascii():
            chunk.check_text()
        ragged: list[csv.InvalidRow] = []

        def set_aside(row: csv.InvalidRow) -> str:
            ragged.append(row)
            return "skip"

        data = self._without_padded_quotes(chunk.data)
        table = csv.read_csv(
            pa.BufferReader(data),
            csv.ReadOptions(column_names=self.columns, use_threads=False, block_size=len(data) + 1),
            csv.ParseOptions(
                delimiter=self.delimiter,
                newlines_in_values=True,
                ignore_empty_lines=False,
                invalid_row_handler=set_aside,
            ),
            self._as_text,
        )
        bad = [row for row in ragged if row.text.strip(self.delimiter + ' \t"')]
        blank, headers = _rows_of(table, [""] * len(self.columns)), _rows_of(table, self.columns)
        dropped = Dropped(
            blank=int(blank.sum()) + len(ragged) - len(bad),
            bad=len(bad),
            first_problem=self._problem(chunk, bad[0]) if bad else "",
            titles=titles + int(headers.sum()),
        )
        records = np.delete(np.arange(len(table) + len(ragged)), [row.number - 1 for row in ragged])
        if not (wanted := ~(blank | headers)).all():
            table, records = table.filter(wanted), records[wanted]
        return Block(
            table,
            lambda row: self._locate(chunk, records[row]),
            dropped,
            self.settings.decimal or ".",
            np.searchsorted(records, [row.number - 1 for row in bad]).tolist(),
        )

    def _problem(self, chunk: Chunk, row: csv.InvalidRow) -> str:
        problem = (
            f"{self._locate(chunk, row.number - 1)}: expected {len(self.columns)} fields, "
            f"found {row.actual_columns} in {row.text[:80]!r}"
        )
        if not self.settings.skip_bad_rows:
            raise DlrmError(f"{problem}. Fix the row, or set data.skip_bad_rows=true")
        return problem

    def _locate(self, chunk: Chunk, record: int) -> str:
        records = re.finditer(row_pattern(self.delimiter), chunk.data + b"\n")
        return chunk.where(next(itertools.islice(records, record, None)).start())

    def _without_padded_quotes(self, data: bytes) -> bytes:
        """Arrow takes a quote after a space for text, so `a, "b"` becomes `a,"b"`."""
        if self.delimiter == " " or b'"' not in data or b' "' not in data:
            return data
        field_start = rb"(?<![^%s\r\n])" % re.escape(self.delimiter.encode())
        return re.sub(rb"%s *+(%s)" % (field_start, QUOTED), rb"\1", data)


def _rows_of(table: pa.Table, fields: Sequence[str]) -> np.ndarray:
    """Marks the rows that hold just these fields. In a file of one column, every line is data."""
    found = np.full(len(table), table.num_columns > 1)
    for column, field in zip(table.itercolumns(), fields, strict=True):
        if not found.any():
            break
        found &= pc.equal(pc.ascii_trim_whitespace(column), field).to_numpy()
    return found
