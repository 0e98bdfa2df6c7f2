"""Cuts a text file into chunks of whole rows, so that several threads can parse it."""

from collections.abc import Callable, Generator

import numpy as np
import pyarrow as pa

from dlrm.data.read.block import Chunk
from dlrm.data.read.files import File
from dlrm.errors import DlrmError

CHUNK_BYTES = 2 << 20
MAX_ROW_BYTES = 16 << 20
QUOTE_ADVICE = "If quotes are ordinary characters in this file, set data.quoted=false"


def count_lines(data: bytes) -> int:
    ends = int(np.count_nonzero(np.frombuffer(data, np.uint8) == ord("\n")))
    return ends + data.count(b"\r") - data.count(b"\r\n") if b"\r" in data else ends


def last_line_end(data: bytes) -> int:
    """A final CR may be half of a CRLF, so it ends nothing."""
    return data.rfind(b"\n") + 1 or data.rfind(b"\r", 0, -1) + 1


def read_bytes(file: File, encoding: str, size: int) -> Generator[bytes, None, None]:
    """The file as UTF-8, without a byte-order mark."""
    try:
        with file.open(decompress=True) as stream:
            if encoding != "utf-8":
                stream = pa.transcoding_input_stream(pa.input_stream(stream), encoding, "utf-8")
            data = stream.read(size).removeprefix(b"\xef\xbb\xbf")
            while data:
                yield data
                data = stream.read(size)
    except UnicodeError as error:
        message = f"{file.name} is not {encoding} text ({error}): set data.encoding"
        raise DlrmError(message) from None


def read_chunks(
    file: File,
    encoding: str,
    size: int,
    last_row_end: Callable[[bytes], int] = last_line_end,
    skip: int = 0,
) -> Generator[Chunk, None, None]:
    """The file after its first `skip` bytes. Every chunk ends with a line end."""
    line, rest = 1, b""
    for more in read_bytes(file, encoding, size):
        line += count_lines(more[:skip])
        data, skip = rest + more[skip:], max(0, skip - len(more))
        if len(data) > MAX_ROW_BYTES and not last_row_end(data[: MAX_ROW_BYTES + 2]):
            raise DlrmError(
                f"{file.name}, line {line} starts a row longer than the limit of "
                f"{MAX_ROW_BYTES >> 20} MiB. Is a quote left open? {QUOTE_ADVICE}"
            )
        end = last_row_end(data)
        rows, rest = data[:end], data[end:]
        if rows:
            yield (chunk := _checked(file, line, rows))
            line += chunk.length
    if rest:
        if last_row_end(rest + b"\n") <= len(rest):
            raise DlrmError(f"{file.name}, line {line}: a quote is never closed. {QUOTE_ADVICE}")
        yield _checked(file, line, rest + b"\n")


def _checked(file: File, line: int, data: bytes) -> Chunk:
    try:
        if not data.isascii():
            data.decode()
    except UnicodeDecodeError as error:
        raise DlrmError(
            f"{file.name}, line {line + count_lines(data[: error.start])} is not UTF-8 text. If "
            "the file is text, name its encoding in data.encoding (such as cp1252 or utf-16), or "
            "save it as UTF-8"
        ) from None
    return Chunk(file, line, count_lines(data), data)
