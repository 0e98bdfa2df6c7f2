"""The file of scores."""

import csv
import io
import itertools
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path, PurePosixPath
from typing import BinaryIO

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq
from pyarrow import fs

from dlrm.config import DataConfig
from dlrm.data import as_written
from dlrm.data.read.files import CODECS, File, find_files, locate
from dlrm.data.read.names import fold
from dlrm.data.read.source import Source
from dlrm.durable import staged
from dlrm.errors import DlrmError
from dlrm.paths import is_url

Write = Callable[[pa.Table], None]

_OTHER_FORMATS = [".json", ".jsonl", ".pq", ".arrow", ".feather", ".xlsx", ".xz", ".zip"]
_DESCRIPTORS = Path("/dev"), Path("/dev/fd"), Path("/proc/self/fd")


def check_output(
    out: str, names: Sequence[str], pattern: str, source: Source, features: Sequence[str]
) -> None:
    """Refuses to write into the input, or over anything but an earlier file of scores."""
    system, path = locate(out)
    if (suffix := PurePosixPath(path).suffix).lower() in _OTHER_FORMATS:
        raise DlrmError(f"cannot write {suffix}: name a .csv, .tsv or .parquet file")
    if (info := system.get_file_info(path)).type == fs.FileType.Directory:
        raise DlrmError(f"--out {out} is a folder: name a file")
    if _is_stream(out):
        return
    existing = find_files([out]) if info.is_file else []
    target, folder = (Path(locate(each)[1]).resolve() for each in (out, pattern))
    inputs = {file.identity for file, _ in source.inputs}
    if target.is_relative_to(folder) or inputs.intersection(file.identity for file in existing):
        raise DlrmError(f"--out {out} would become part of the input {pattern}: write it elsewhere")
    if existing and info.size and not _holds_scores(existing, names, source, features):
        raise DlrmError(f"{out} exists and is no file of scores: choose another --out")


def _holds_scores(
    files: list[File], names: Sequence[str], source: Source, features: Sequence[str]
) -> bool:
    """Whether it has our output column, after at most some of the input's, and is not a log."""
    try:
        earlier = Source.of_files(files, DataConfig(quoted=True), names[-1:], guessing=False)
        *kept, last = earlier.own_columns
        for make_block in itertools.islice(earlier.blocks([last]), 1):
            make_block().table[last].cast(pa.float64())
    except (DlrmError, pa.ArrowException):
        return False
    are_ours = set(map(fold, kept)) <= set(map(fold, [*source.columns, *names]))
    is_log = set(features) <= set(kept) and earlier.own_columns != names
    return last == names[-1] and are_ours and not is_log and not earlier.titles().total()


@contextmanager
def score_writer(out: str, names: Sequence[str], list_separator: str) -> Iterator[Write]:
    """Writes Parquet, TSV or else CSV, by the suffix. The file appears only once it is complete."""
    suffixes = PurePosixPath(locate(out)[1].lower()).suffixes[-2:]
    with ExitStack() as stack:
        file = stack.enter_context(_uploaded(out) if is_url(out) else _replaced(out))
        if suffixes and (codec := CODECS.get(suffixes[-1][1:])):
            file = stack.enter_context(pa.CompressedOutputStream(file, codec))
        if ".parquet" in suffixes:
            yield stack.enter_context(_parquet_writer(file))
        else:
            yield _text_writer(file, names, "\t" if ".tsv" in suffixes else ",", list_separator)


def _is_stream(out: str) -> bool:
    """A pipe, a terminal or a redirected /dev/stdout, which is appended to and never replaced."""
    path = Path(out)
    return path.exists() and (not path.is_file() or path.parent in _DESCRIPTORS)


@contextmanager
def _replaced(out: str) -> Iterator[BinaryIO]:
    if _is_stream(out):
        with Path(out).open("ab") as stream:
            yield stream
        return
    path = Path(out).expanduser().resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    with staged(path) as partial, partial.open("wb") as file:
        if path.exists():
            shutil.copymode(path, partial)
        yield file


@contextmanager
def _uploaded(url: str) -> Iterator[BinaryIO]:
    """Through a local file, since closing a remote one after a failure would publish a part."""
    system, path = locate(url)
    with tempfile.TemporaryDirectory(prefix="dlrm-") as folder:
        with (local := Path(folder, "scores")).open("wb") as file:
            yield file
        fs.copy_files(str(local), path, destination_filesystem=system)


@contextmanager
def _parquet_writer(file: BinaryIO) -> Iterator[Write]:
    writers: list[pq.ParquetWriter] = []

    def write(table: pa.Table) -> None:
        if not writers:
            writers.append(pq.ParquetWriter(file, table.schema))
        writers[0].write_table(table.cast(writers[0].schema))

    try:
        yield write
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
        columns = [as_written(column, list_separator) for column in table.columns]
        # Arrow quotes all text or none, so only blocks that need it get quotes.
        special = (pc.match_substring_regex(c, f'["\r\n{delimiter}]') for c in columns[:-1])
        quoting = "needed" if any(pc.any(found).as_py() for found in special) else "none"
        options = pyarrow.csv.WriteOptions(
            include_header=False, delimiter=delimiter, quoting_style=quoting
        )
        pyarrow.csv.write_csv(pa.table(columns, names=list(names)), file, options)

    return write
