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

from dlrm.durable import staged
from dlrm.errors import DlrmError

Write = Callable[[pa.Table], None]

_OTHER_FORMATS = [".json", ".jsonl", ".pq", ".arrow", ".xlsx", ".bz2", ".xz", ".zip"]
_DESCRIPTORS = Path("/dev"), Path("/dev/fd"), Path("/proc/self/fd")


@contextmanager
def score_writer(path: Path, names: Sequence[str], list_separator: str) -> Iterator[Write]:
    """Writes Parquet, TSV or else CSV, by the suffix. The file appears only once it is complete."""
    if path.suffix.lower() in _OTHER_FORMATS:
        raise DlrmError(f"cannot write {path.suffix}: name a .csv, .tsv or .parquet file")
    suffixes = [suffix.lower() for suffix in path.suffixes[-2:]]
    compression = {".gz": "gzip", ".zst": "zstd"}.get(path.suffix.lower())
    with ExitStack() as stack:
        # A pipe, a terminal or a redirected /dev/stdout must not be replaced.
        if path.exists() and (not path.is_file() or path.parent in _DESCRIPTORS):
            file = stack.enter_context(path.open("ab"))
        else:
            path.parent.mkdir(parents=True, exist_ok=True)
            file = stack.enter_context(stack.enter_context(staged(path.resolve())).open("wb"))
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
