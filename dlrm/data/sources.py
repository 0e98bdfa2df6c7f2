"""Turns paths and frames into sources of blocks."""

import functools
import glob
import json
import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from dlrm.config import DataConfig
from dlrm.data.blocks import Block, Dropped, Source, check_width, fold
from dlrm.data.delimited import DelimitedFile
from dlrm.data.frames import text_column, to_table
from dlrm.data.text import Chunk, read_chunks
from dlrm.errors import DlrmError

_BLOCK_CELLS = 1 << 19


def find_files(patterns: Sequence[str | os.PathLike[str]]) -> list[Path]:
    """The files that paths, folders and globs name, with `day_2` before `day_10`."""
    files = []
    for pattern in patterns:
        path = Path(pattern).expanduser()
        matches = [str(path)] if path.exists() else glob.glob(str(path), recursive=True)  # noqa: PTH207
        found = {file for match in matches for file in _files_under(Path(match))}
        if not found:
            raise DlrmError(f"there is no file at {pattern}")
        files += sorted(found, key=_natural_order)
    return files


def open_file(
    path: Path, settings: DataConfig, expected: Sequence[str], guessing: bool = False
) -> Source:
    """`expected` are names by which a text file's header can be known. Only one who is
    `guessing` roles needs to hear of every other column."""
    if not path.is_file():
        raise DlrmError(f"{path} is not a regular file. Input is read twice: save it first")
    with _reading(path), path.open("rb") as file:
        if file.read(4) == b"PAR1":
            return ParquetFile(path)
    if {".jsonl", ".ndjson", ".json"} & {suffix.lower() for suffix in path.suffixes[-2:]}:
        return JsonLinesFile(path, settings, [] if guessing else expected)
    return DelimitedFile(path, settings, expected)


def open_sources(source: Any, settings: DataConfig, expected: Sequence[str]) -> list[Source]:
    paths = source if isinstance(source, list | tuple) and source else [source]
    if all(isinstance(path, str | os.PathLike) for path in paths):
        return [open_file(path, settings, expected) for path in find_files(paths)]
    return [Frame(to_table(source))]


class Frame:
    name = "the table"

    def __init__(self, table: pa.Table) -> None:
        self.table, self.columns = table, table.column_names
        check_width(self.name, len(self.columns))

    def blocks(self, columns: Sequence[str]) -> Iterator[Callable[[], Block]]:
        rows = _block_rows(columns)
        for start in range(0, len(self.table), rows):
            yield functools.partial(_numbered, self.name, self.table.slice(start, rows), start)


class ParquetFile:
    def __init__(self, path: Path) -> None:
        self.path, self.name = path, str(path)
        self.columns = pq.read_schema(path).names
        check_width(self.name, len(self.columns))

    def blocks(self, columns: Sequence[str]) -> Iterator[Callable[[], Block]]:
        start = 0
        with (
            _reading(self.path),
            pq.ParquetFile(self.path, buffer_size=1 << 16, pre_buffer=False) as file,
        ):
            for batch in file.iter_batches(_block_rows(columns), columns=list(columns)):
                yield functools.partial(_numbered, self.name, pa.table(batch), start)
                start += len(batch)


class JsonLinesFile:
    """Numbers stay text, since Arrow's own reader would round a 20-digit id to a float."""

    def __init__(self, path: Path, settings: DataConfig, expected: Sequence[str]) -> None:
        self.path, self.name, self.settings = path, str(path), settings
        self._decode = json.JSONDecoder(parse_int=str, parse_float=str).decode
        # Any line may bring a new key. Only a reader that knows its columns can stop looking.
        known = {fold(name) for name in expected}
        keys: dict[str, Any] = {}
        with closing(read_chunks(path, settings.encoding)) as chunks:
            for chunk in chunks:
                for row in self._rows(chunk)[0].values():
                    keys |= row
                check_width(self.name, len(keys))
                if known and known <= {fold(key) for key in keys}:
                    break
        if not keys:
            raise DlrmError(f"{path} is empty")
        self.columns = list(keys)

    def blocks(self, columns: Sequence[str]) -> Iterator[Callable[[], Block]]:
        for chunk in read_chunks(self.path, self.settings.encoding):
            yield functools.partial(self._parse, chunk, columns)

    def _parse(self, chunk: Chunk, columns: Sequence[str]) -> Block:
        rows, dropped, gaps = self._rows(chunk)
        separator, lines = self.settings.list_separator, list(rows)
        table = pa.table(
            {n: text_column([row.get(n) for row in rows.values()], separator) for n in columns}
        )
        return Block(table, lambda row: f"{self.path}, line {lines[row]}", dropped, gaps=gaps)

    def _rows(self, chunk: Chunk) -> tuple[dict[int, dict[str, Any]], Dropped, list[int]]:
        chunk.check_text()
        rows: dict[int, dict[str, Any]] = {}
        dropped, gaps = Dropped(), []
        for number, line in enumerate(chunk.data.splitlines(), chunk.line):
            try:
                row = self._decode(line.decode())
            except (ValueError, RecursionError):
                row = None
            if isinstance(row, dict):
                rows[number] = row
            elif not line.strip():
                dropped.blank += 1
            else:
                problem = f"{self.path}, line {number}: {line.decode()[:80]!r} is not a JSON object"
                if not self.settings.skip_bad_rows:
                    raise DlrmError(f"{problem}. Put one on each line, or set data.skip_bad_rows")
                dropped.add(Dropped(0, 1, problem))
                gaps.append(len(rows))
        return rows, dropped, gaps


def _numbered(name: str, table: pa.Table, start: int) -> Block:
    if pa.string_view() in table.schema.types:  # Arrow cannot take rows from these.
        kinds = (
            f.with_type(pa.string()) if f.type == pa.string_view() else f for f in table.schema
        )
        table = table.cast(pa.schema(kinds))
    return Block(table, lambda row: f"{name}, row {start + row + 1}")


def _block_rows(columns: Sequence[str]) -> int:
    return max(256, min(_BLOCK_CELLS // max(len(columns), 1), 16384))


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, pa.ArrowException) as error:
        raise DlrmError(f"cannot read {path}: {error}") from None


def _files_under(path: Path) -> list[Path]:
    """Hidden files, and markers such as Spark's `_SUCCESS`, hold no rows."""
    if not path.is_dir():
        return [path]
    shown = (child for child in path.iterdir() if not child.name.startswith((".", "_")))
    return [file for child in shown for file in _files_under(child)]


def _natural_order(path: Path) -> list[str]:
    return [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", str(path))]
