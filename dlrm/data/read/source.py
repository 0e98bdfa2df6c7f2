"""Any input as one table: files of any format with all their columns, or rows in memory."""

import functools
import itertools
import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from typing import Any

import numpy as np
import pyarrow as pa

from dlrm.config import DataConfig
from dlrm.data.read import text
from dlrm.data.read.block import Block, Chunk, Reader
from dlrm.data.read.columnar import ColumnarReader
from dlrm.data.read.csv_dialect import find_dialect
from dlrm.data.read.delimited import TITLES, DelimitedReader
from dlrm.data.read.files import File, find_files
from dlrm.data.read.frames import to_table
from dlrm.data.read.json_lines import JsonLinesReader
from dlrm.data.read.names import check_width, find_columns, fold, match_columns, replaced_columns
from dlrm.errors import DlrmError

_HEAD_BYTES = 1 << 20
_BLOCK_ROWS = 4096
"""Smaller files are parsed together, or the work per block would outweigh the work per row."""
_OTHER_FORMATS = {
    b"PK\3\4": "an Excel workbook, or a zip archive without that suffix",
    b"\xd0\xcf\x11\xe0": "an Excel workbook",
    b"\x1f\x8b": "compressed with gzip, but lacks the suffix .gz",
    b"ORC\n": "in ORC format",
    b"Obj\1": "in Avro format",
    b"SQLite f": "an SQLite database",
    b"\x80\5": "a pickle",
    b"\x80\4": "a pickle",
}


class Source:
    """A column that only some of the files have is missing in the others."""

    def __init__(self, inputs: Sequence[tuple[File, Reader]], settings: DataConfig) -> None:
        self.inputs, self.settings = inputs, settings
        self.name = inputs[0][0].name + f" and {len(inputs) - 1:,} more" * (len(inputs) > 1)
        self._headers: dict[tuple[str, ...], File] = {}
        self.own_columns: list[str] = inputs[0][1].schema.names
        """The first file's, without its partitions."""
        self.in_memory = inputs[0][0].home is None
        self.is_delimited = isinstance(inputs[0][1], DelimitedReader)
        self.columns: list[str] = []
        for file, reader in inputs:
            names = reader.schema.names
            if (header := (*names, *_partitions(file, names))) not in self._headers:
                self._headers[header] = file
                known = find_columns(tuple(self.columns), header) if self.columns else {}
                self.columns += [name for name in header if not known.get(name)]
                check_width(self.name, len(self.columns))

    @classmethod
    def of_files(
        cls, files: Sequence[File], settings: DataConfig, expected: Sequence[str], guessing: bool
    ) -> "Source":
        """A header is known by the `expected` names. Only `guessing` needs all other columns."""
        inputs: list[tuple[File, Reader]] = []
        for file in files:
            if reader := _open(
                file, settings, expected, guessing, inputs[-1][1] if inputs else None
            ):
                inputs.append((file, reader))
        if not inputs:
            raise DlrmError(
                f"{files[0].name} is empty" + ", as are the other files" * (len(files) > 1)
            )
        return cls(inputs, settings)

    @classmethod
    def of(cls, rows: Any, settings: DataConfig, expected: Sequence[str]) -> "Source":
        """From paths, folders, globs and URLs, or from anything that `to_table` takes."""
        paths = rows if isinstance(rows, list | tuple) and rows else [rows]
        if all(isinstance(path, str | os.PathLike) for path in paths):
            return cls.of_files(find_files(paths), settings, expected, guessing=False)
        return cls(
            [(File("the table"), ColumnarReader.of_table(to_table(rows, settings)))], settings
        )

    def match(self, wanted: Sequence[str], in_each_file: Sequence[str] = ()) -> dict[str, str]:
        """Each wanted name's spelling in `columns`. A file with none of them is no part of this."""
        for header, file in self._headers.items() if len(self._headers) > 1 else []:
            found = match_columns(file.name, header, wanted, required=False)
            match_columns(file.name, header, in_each_file if found else wanted)
        return match_columns(self.name, self.columns, wanted)

    def refuse_renamed(self, used: Sequence[str], known: Sequence[str]) -> None:
        for file, absent, instead in replaced_columns(self._headers, used, known):
            raise DlrmError(
                f"{self._headers[file].name} has no column {absent!r}, but has {instead!r}. "
                "If that is the same column, rename it. If not, name its role or --ignore it"
            )

    def notes(self, used: Sequence[str]) -> list[str]:
        lacking = {
            name: file.name
            for header, file in reversed(self._headers.items())
            for name, spellings in find_columns(header, tuple(used)).items()
            if not spellings
        }
        return [f"{name} is missing in some files, such as {f}" for name, f in lacking.items()]

    def types(self, column: str) -> set[pa.DataType]:
        """The column's type in each file that has it."""
        return self._types[fold(column)]

    @functools.cached_property
    def _types(self) -> dict[str, set[pa.DataType]]:
        types = defaultdict(set)
        for schema in {id(reader): reader.schema for _, reader in self.inputs}.values():
            for name, kind in zip(schema.names, schema.types, strict=True):
                types[fold(name)].add(kind)
        return types

    def partition_values(self, column: str) -> set[str | None]:
        """The column's values in the paths, where no file itself has it."""
        files = [] if self.types(column) else self.inputs
        return {file.partitions.get(column) for file, _ in files}

    def blocks(self, columns: Sequence[str]) -> Iterator[Callable[[], Block]]:
        """The rows in order, with at least these of `self.columns`. Any thread may make a block."""
        chunks: list[Chunk] = []
        rows = size = 0
        for n, (file, reader) in enumerate(self.inputs):
            for chunk in reader.split(file, columns):
                chunks.append(chunk)
                rows += chunk.length
                size += (
                    len(chunk.content)
                    if isinstance(chunk.content, bytes)
                    else chunk.length * len(columns) * 8
                )
                if rows >= _BLOCK_ROWS or 2 * size >= text.CHUNK_BYTES:
                    yield functools.partial(self._parse, reader, chunks, columns)
                    chunks, rows, size = [], 0, 0
            if chunks and (n + 1 == len(self.inputs) or self.inputs[n + 1][1] != reader):
                yield functools.partial(self._parse, reader, chunks, columns)
                chunks, rows, size = [], 0, 0

    def parts(self, size: int) -> list["Source"]:
        """Runs of consecutive files, each of about `size` bytes or more."""
        before = itertools.accumulate((file.size for file, _ in self.inputs), initial=0)
        runs = itertools.groupby(self.inputs, lambda _: next(before) // size)
        return [Source(list(inputs), self.settings) for _, inputs in runs]

    def titles(self) -> Counter[str]:
        readers = (reader for _, reader in self.inputs if isinstance(reader, DelimitedReader))
        return Counter({TITLES: sum(reader.dialect.titles for reader in readers)})

    def _parse(self, reader: Reader, chunks: list[Chunk], columns: Sequence[str]) -> Block:
        block = reader.parse(chunks)
        block.check_readable(self.settings.skip_bad_rows)
        table = block.table
        own = match_columns(chunks[0].file.name, table.schema.names, columns, required=False)
        if block.unreadable or any(own.get(name) != name for name in columns):
            cells = {n: table[own[n]] if n in own else _from_paths(block, n) for n in columns}
            block.table = pa.table(cells)
        if block.unreadable:
            places = np.union1d(block.places, list(block.unreadable))
            rows = np.searchsorted(block.places, places)
            block.table = block.table.take(pa.array(rows, mask=~np.isin(places, block.places)))
            block.places = places
        return block


def _partitions(file: File, columns: Sequence[str]) -> list[str]:
    found = find_columns(tuple(columns), tuple(file.partitions)) if "=" in file.name else {}
    return [key for key, spellings in found.items() if not spellings]


def _from_paths(block: Block, column: str) -> pa.Array:
    """A column that the files lack: their Hive partition's value, or else missing."""
    values = []
    for partitions in (chunk.file.partitions for chunk in block.chunks):
        keys = find_columns(tuple(partitions), (column,))[column]
        values.append(partitions[keys[-1]] if keys else None)
    return pa.array(values, pa.string()).take(block.chunk_of(block.places))


def _open(
    file: File, settings: DataConfig, expected: Sequence[str], guessing: bool, last: Reader | None
) -> Reader | None:
    """The file's reader, which is `last` where that will do, or None if the file is empty."""
    with file.open() as raw:
        magic = raw.read(8)
    reader: Reader
    if magic.startswith(b"PAR1"):
        reader = ColumnarReader.of_parquet(file)
    elif magic.startswith((b"ARROW1", b"\xff\xff\xff\xff")):
        reader = ColumnarReader.of_feather(file)
    elif re.search(r"(?i)\.(jsonl|ndjson|json)(\.\w+)?$", file.name):
        reader = JsonLinesReader.open(file, settings, [] if guessing else expected)
    else:
        return _open_delimited(file, settings, expected, last)
    return None if not reader.schema.names else last if reader == last else reader


def _open_delimited(
    file: File, settings: DataConfig, expected: Sequence[str], last: Reader | None
) -> Reader | None:
    with closing(text.read_bytes(file, settings.encoding, _HEAD_BYTES)) as stream:
        head = next(stream, b"")
    if not head.strip():
        return None
    if isinstance(last, DelimitedReader) and last.dialect.fits(head):
        return last
    for magic, form in _OTHER_FORMATS.items():
        if head.startswith(magic):
            raise DlrmError(f"{file.name} is {form}: save it as CSV or Parquet")
    with closing(text.read_chunks(file, settings.encoding, _HEAD_BYTES)) as chunks:
        head = next(chunks).content
    dialect = find_dialect(file.name, head, settings, expected)
    return DelimitedReader(dialect._replace(header=head[: dialect.start]), settings)
