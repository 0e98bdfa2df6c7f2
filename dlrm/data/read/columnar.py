"""Reads Parquet, Feather and tables in memory, whose columns already have types."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import IO

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from dlrm.data.read.block import Block, Chunk
from dlrm.data.read.files import File
from dlrm.data.read.names import match_columns

_CHUNK_CELLS = 1 << 19

Tables = Callable[[File, list[str], int], Iterator[pa.Table]]
"""A file's given columns, in tables of about the given number of rows or more."""


@dataclass
class ColumnarReader:
    schema: pa.Schema
    tables: Tables

    @classmethod
    def of_parquet(cls, file: File) -> "ColumnarReader":
        with file.open() as raw:
            return cls(pq.ParquetFile(raw).schema_arrow, _parquet_tables)

    @classmethod
    def of_feather(cls, file: File) -> "ColumnarReader":
        with file.open() as raw:
            return cls(_open_ipc(raw)[0], _feather_tables)

    @classmethod
    def of_table(cls, table: pa.Table) -> "ColumnarReader":
        return cls(table.schema, lambda *_: iter([table]))

    def split(self, file: File, columns: Sequence[str]) -> Iterator[Chunk]:
        own = list(match_columns(file.name, self.schema.names, columns, False).values())
        rows, first = max(256, min(_CHUNK_CELLS // max(len(own), 1), 16384)), 1
        for table in self.tables(file, own, rows):
            for start in range(0, max(len(table), 1), rows):
                part = table.slice(start, rows) if len(table) > rows else table
                yield Chunk(file, first, len(part), part)
                first += len(part)

    def parse(self, chunks: Sequence[Chunk]) -> Block:
        table = pa.concat_tables([c.content for c in chunks]) if chunks[1:] else chunks[0].content
        return Block(table, chunks, np.arange(sum(chunk.length for chunk in chunks)))


def _parquet_tables(file: File, columns: list[str], rows: int) -> Iterator[pa.Table]:
    with file.open() as raw:
        parquet = pq.ParquetFile(raw, buffer_size=1 << 16, pre_buffer=False)
        threads = parquet.metadata.num_rows > rows
        for batch in parquet.iter_batches(rows, columns=columns, use_threads=threads):
            yield pa.Table.from_batches([batch])


def _feather_tables(file: File, columns: list[str], rows: int) -> Iterator[pa.Table]:
    with file.open() as raw:
        for batch in _open_ipc(raw)[1]:
            yield pa.Table.from_batches([batch]).select(columns)


def _open_ipc(raw: IO[bytes]) -> tuple[pa.Schema, Iterator[pa.RecordBatch]]:
    """Arrow's file format, which Feather is, or its stream format."""
    is_file = raw.read(6) == b"ARROW1"
    raw.seek(0)
    reader = pa.ipc.open_file(raw) if is_file else pa.ipc.open_stream(raw)
    batches = map(reader.get_batch, range(reader.num_record_batches)) if is_file else iter(reader)
    return reader.schema, batches
