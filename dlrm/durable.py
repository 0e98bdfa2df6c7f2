"""Writes that are either whole or absent after a crash, and locks that keep writers apart."""

import os
import shutil
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from dlrm.errors import DlrmError

PARTIAL_SUFFIX = ".partial"


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def discard(folder: Path) -> None:
    """Renames it first, so that a half-removed folder is never taken for a damaged one."""
    remove(folder.rename(_hidden(folder)))


def _hidden(path: Path) -> Path:
    return path.with_name(f".{path.name}.{os.getpid()}{PARTIAL_SUFFIX}")


@contextmanager
def staged(path: Path) -> Iterator[Path]:
    """A hidden name to write a file or folder under. It becomes `path` once it is safe on disk."""
    partial = _hidden(path)
    remove(partial)  # A killed process may have had this one's number.
    try:
        yield partial
        for written in [*partial.rglob("*"), partial]:
            sync(written)
        partial.replace(path)
        sync(path.parent)
    finally:
        remove(partial)


def write_text(path: Path, text: str) -> None:
    with staged(path) as partial:
        partial.write_text(text, encoding="utf-8")


@contextmanager
def locked(path: Path, busy: str) -> Iterator[None]:
    """Holds the lock file `path`, or raises the message `busy` at once if another job does."""
    lock = FileLock(path, timeout=0)
    try:
        lock.acquire()
    except Timeout:
        raise DlrmError(busy) from None
    try:
        yield
    finally:
        lock.release()


def checksum(path: Path) -> tuple[int, int]:
    """A file's size and CRC-32."""
    crc = 0
    with path.open("rb") as file:
        while chunk := file.read(1 << 20):
            crc = zlib.crc32(chunk, crc)
        return file.tell(), crc
