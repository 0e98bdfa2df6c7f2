"""The file of scores."""

import csv
import io
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import BinaryIO

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq

from dlrm.checkpoint.durable import staged

Write = Callable[[pa.Table], None]


@contextmanager
def score_writer(path: Path, names: Sequence[str], list_separator: str) -> Iterator[Write]:
    """Writes Parquet, TSV or else CSV, by the suffix. The file appears only once it is complete."""
    with ExitStack() as stack:
        # A pipe or a terminal cannot be replaced.
        if path.is_file() or not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            target = stack.enter_context(staged(path.resolve()))
        else:
            target = path
        suffixes = [suffix.lower() for suffix in path.suffixes[-2:]]
        compression = {".gz": "gzip", ".zst": "zstd"}.get(path.suffix.lower())
        file = stack.enter_context(target.open("wb"))
        if compression:
            file = stack.enter_context(pa.CompressedOutputStream(file, compression))
        if ".parquet" in suffixes:
            yield stack.enter_context(_parquet_writer(file, names))
        else:
            yield _text_writer(file, names, "\t" if ".tsv" in suffixes else ",", list_separator)


@contextmanager
def _parquet_writer(file: BinaryIO, names: Sequence[str]) -> Iterator[Write]:
    writers: list[pq.ParquetWriter] = []

    def write(table: pa.Table) -> None:
        if not writers:
            writers.append(pq.ParquetWriter(file, table.schema))
        writers[0].write_table(table.cast(writers[0].schema))

    try:
        yield write
        if not writers:
            columns = [*(pa.array([], pa.string()) for _ in names[1:]), pa.array([], pa.float32())]
            write(pa.table(columns, names=list(names)))
    finally:
        for writer in writers:
            writer.close()


def _text_writer(
    file: BinaryIO, names: Sequence[str], delimiter: str, list_separator: str
) -> Write:
    header = io.StringIO()
    csv.writer(header, delimiter=delimiter, lineterminator="\n").writerow(names)
    file.write(header.getvalue().encode())

    def write(table: pa.Table) -> None:
        columns = [as_text(column, list_separator) for column in table.columns]
        # Arrow quotes all text or none, so only blocks that need it get quotes.
        special = (pc.match_substring_regex(c, f'["\r\n{delimiter}]') for c in columns[:-1])
        quoting = "needed" if any(pc.any(found).as_py() for found in special) else "none"
        options = pyarrow.csv.WriteOptions(
            include_header=False, delimiter=delimiter, quoting_style=quoting
        )
        pyarrow.csv.write_csv(pa.table(columns, names=list(names)), file, options)

    return write


def as_text(column: pa.ChunkedArray, list_separator: str) -> pa.ChunkedArray:
    if isinstance(column.type, pa.ListType | pa.LargeListType | pa.FixedSizeListType):
        return pc.binary_join(column.cast(pa.list_(pa.string())), list_separator)
    return column.cast(pa.string())
