"""Cuts a text file into chunks of whole rows, so that several threads can parse it."""

import re
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa

from dlrm.data.blocks import MAX_ROW_BYTES
from dlrm.errors import DlrmError

CHUNK_BYTES = 2 << 20
QUOTED = rb'"[^"]*+(?:""[^"]*+)*+"'
_BYTE_ORDER_MARK = b"\xef\xbb\xbf"


@dataclass(frozen=True)
class Chunk:
    path: Path
    line: int
    """The number of its first line."""
    data: bytes

    def where(self, offset: int) -> str:
        return f"{self.path}, line {self.line + count_lines(self.data[:offset])}"

    def check_text(self) -> None:
        try:
            self.data.decode()
        except UnicodeDecodeError as error:
            raise DlrmError(
                f"{self.where(error.start)} is not UTF-8 text. If the file is text, name its "
                "encoding in data.encoding (such as cp1252 or utf-16), or save it as UTF-8"
            ) from None


def count_lines(data: bytes) -> int:
    return int(np.count_nonzero(np.frombuffer(data, np.uint8) == ord("\n"))) or data.count(b"\r")


def read_bytes(path: Path, encoding: str, size: int) -> Iterator[bytes]:
    """The file as UTF-8, decompressed as its suffix says."""
    try:
        with pa.input_stream(str(path), compression="detect") as raw:
            stream = pa.transcoding_input_stream(raw, encoding, "utf-8")
            data = stream.read(size).removeprefix(_BYTE_ORDER_MARK)
            while data:
                yield data
                data = stream.read(size)
    except UnicodeError as error:
        raise DlrmError(f"{path} is not {encoding} text ({error}): set data.encoding") from None
    except (OSError, pa.ArrowException) as error:
        raise DlrmError(f"cannot read {path}: {error}") from None


def read_chunks(
    path: Path, encoding: str, delimiter: str | None = None, skip: int = 0, size: int = CHUNK_BYTES
) -> Generator[Chunk, None, None]:
    """The file after its first `skip` bytes. Given a delimiter, quoted fields stay whole."""
    line, rest = 1, b""
    for more in read_bytes(path, encoding, size):
        line += count_lines(more[:skip])
        data, skip = rest + more[skip:], max(0, skip - len(more))
        end = _rows_end(data, delimiter)
        if len(data) > MAX_ROW_BYTES and not _rows_end(data[: MAX_ROW_BYTES + 2], delimiter):
            raise DlrmError(
                f"{path}, line {line} starts a row longer than the limit of "
                f"{MAX_ROW_BYTES >> 20} MiB. Is a quote left open?"
            )
        if end:
            chunk = Chunk(path, line, data[:end])
            yield chunk
            line += count_lines(chunk.data)
        rest = data[end:]
    if rest:
        if not _rows_end(rest + b"\n", delimiter) > len(rest):
            chunk = Chunk(path, line, rest)
            raise DlrmError(f"{chunk.where(_rows_end(rest, delimiter))}: a quote is never closed")
        yield Chunk(path, line, rest)


def row_pattern(delimiter: str) -> bytes:
    """Matches a row and its line end. A quote opens a field only where the field begins."""
    mark = re.escape(delimiter.encode())
    padding = b"" if delimiter == " " else b" *+"
    field = rb'(?:%s%s|(?!%s"))[^%s\r\n]*+' % (padding, QUOTED, padding, mark)
    return rb"%s(?:%s%s)*+(?:\r\n|\n|\r(?!\Z))" % (field, mark, field)


def _rows_end(data: bytes, delimiter: str | None) -> int:
    """Where the last whole row ends. A final CR may be half of a CRLF, so it ends nothing."""
    if delimiter is None or b'"' not in data:
        return data.rfind(b"\n") + 1 or data.rfind(b"\r", 0, -1) + 1
    rows = re.match(b"(?:%s)*+" % row_pattern(delimiter), data)
    return rows.end() if rows else 0
