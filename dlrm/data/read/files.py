"""Finds the files that paths, folders, globs, archives and URLs name, and opens them."""

import functools
import glob
import lzma
import os
import re
import shutil
import tarfile
import tempfile
import zipfile
import zlib
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO
from urllib.parse import unquote

import pyarrow as pa
from fsspec.implementations.arrow import ArrowFSWrapper
from fsspec.implementations.tar import TarFileSystem
from fsspec.implementations.zip import ZipFileSystem
from pyarrow import fs

from dlrm.errors import DlrmError
from dlrm.paths import is_url

CODECS = {"gz": "gzip", "gzip": "gzip", "tgz": "gzip", "bz2": "bz2", "zst": "zstd", "lz4": "lz4"}
_ARCHIVE = re.compile(r"(?i)\.(zip|tgz|tar(\.(gz|bz2|xz))?)$")
_OURS = (
    ("run.json", ".run.lock"),
    ("run.json", "checkpoints"),
    ("store.json", "store.lock"),
    ("store.json", "encoder"),
)
_HOLDS_NO_ROWS = re.compile(r"(?i)[._]|(readme|licen[cs]e)(\.(md|txt|rst))?$")
_LOCAL = fs.LocalFileSystem()
_UNREADABLE = (OSError, EOFError, lzma.LZMAError, tarfile.TarError, zipfile.BadZipFile, zlib.error)


@dataclass(eq=False)
class File:
    name: str
    """As messages show it."""
    path: str = ""
    home: "fs.FileSystem | File | None" = None
    """Its file system, or the archive that holds it."""
    size: int = 0
    identity: Hashable = None
    """The same for every path and link that leads to this file."""
    changed: Sequence[int] = ()

    @property
    def filesystem(self) -> fs.FileSystem:
        return _archive(self.home) if isinstance(self.home, File) else self.home

    @property
    def partitions(self) -> dict[str, str | None]:
        """Hive's `key=value` folders above it."""
        pairs = re.findall(r"(?<![^/])([^/=]+)=([^/]*)(?=/)", self.name)
        return {k: None if v == "__HIVE_DEFAULT_PARTITION__" else unquote(v) for k, v in pairs}

    @contextmanager
    def open(self, decompress: bool = False) -> Iterator[IO[bytes]]:
        """Its bytes as stored, or as a stream that is decompressed as the suffix says."""
        suffix = self.path.lower().rpartition(".")[2] if decompress else ""
        with reading(self.name), self.filesystem.open_input_file(self.path) as raw:
            if suffix in CODECS and self.size:
                yield pa.CompressedInputStream(raw, CODECS[suffix])
            else:
                yield lzma.LZMAFile(raw) if suffix == "xz" else raw  # noqa: SIM115


@contextmanager
def reading(name: str) -> Iterator[None]:
    try:
        yield
    except (*_UNREADABLE, pa.ArrowException) as error:
        raise DlrmError(f"cannot read {name}: {error}") from None


def locate(path: str | os.PathLike[str]) -> tuple[fs.FileSystem, str]:
    """The file system of a path or URL, and the path within it."""
    path = os.fspath(path)
    if not is_url(path):
        return _LOCAL, str(Path(path).expanduser())
    # Arrow would take a glob's `?` for the start of the URL's options.
    parts = re.fullmatch(r"(\w+://[^/?]*)(.*?)(\?\w+=.*)?", path)
    assert parts
    with reading(path):
        system, root = fs.FileSystem.from_uri(f"{parts[1]}/{parts[3] or ''}")
    return system, root.rstrip("/") + parts[2].rstrip("/")


def find_files(patterns: Sequence[str | os.PathLike[str]]) -> list[File]:
    """Each pattern's files, with `day_2` before `day_10`."""
    files = []
    for pattern in [os.fspath(each) for each in patterns]:
        system, path = locate(pattern)
        scheme = pattern[: pattern.index("://") + 3] if is_url(pattern) else ""
        with reading(pattern):
            found = {
                file.name: file
                for info in _matches(system, path)
                for file in _files_at(system, info, scheme)
            }
        if not found:
            raise DlrmError(f"there is no file at {pattern}")
        files += [found[name] for name in sorted(found, key=natural_order)]
    return files


def _matches(system: fs.FileSystem, path: str) -> list[fs.FileInfo]:
    if (named := system.get_file_info(path)).type != fs.FileType.NotFound:
        return [named]
    if system is _LOCAL:
        paths = glob.glob(path, recursive=True)  # noqa: PTH207
    else:
        paths = ArrowFSWrapper(system, skip_instance_cache=True).glob(path)
    literal = re.split(r"[*?\[]", path)[0].count("/")

    @functools.cache
    def is_ours(folder: str) -> bool:
        return _is_run_or_store(system.get_file_info(fs.FileSelector(folder)))

    def is_input(match: str) -> bool:
        """A wildcard never leads to a marker such as `_SUCCESS`, nor into a run or a store."""
        names = match.split("/")
        return not any(re.fullmatch(r"_[^.]*", name) for name in names[literal:]) and not any(
            is_ours("/".join(names[:depth])) for depth in range(literal + 1, len(names))
        )

    return system.get_file_info(list(filter(is_input, paths)))


def _is_run_or_store(children: list[fs.FileInfo]) -> bool:
    return any(map({child.base_name for child in children}.issuperset, _OURS))


def _files_at(system: fs.FileSystem, info: fs.FileInfo, scheme: str) -> Iterator[File]:
    if info.type == fs.FileType.Directory:
        children = system.get_file_info(fs.FileSelector(info.path))
        if not _is_run_or_store(children):
            for child in children:
                if not _HOLDS_NO_ROWS.match(child.base_name):
                    yield from _files_at(system, child, scheme)
        return
    name = scheme + info.path
    if not info.is_file:
        raise DlrmError(f"{name} is not a regular file. Input is read twice: save it first")
    file = File(name, info.path, system, info.size, name, (info.mtime_ns,))
    if system is _LOCAL:
        status = os.stat(info.path)  # noqa: PTH116
        file.identity = status.st_dev, status.st_ino
        file.changed = status.st_mtime_ns, status.st_ctime_ns
    if not _ARCHIVE.search(name):
        yield file
        return
    for path, member in _archive(file).handler.fs.find("", detail=True).items():
        if not any(map(_HOLDS_NO_ROWS.match, path.removeprefix("./").split("/"))):
            identity = file.identity, path
            yield File(f"{name}/{path}", path, file, member["size"], identity, file.changed)


@functools.lru_cache(4)
def _archive(file: File) -> fs.PyFileSystem:
    if file.path.lower().endswith(".zip"):
        archive = ZipFileSystem(file.filesystem.open_input_file(file.path))
    else:  # Members are read in any order, which a compressed stream would have to start over for.
        unpacked = tempfile.TemporaryFile()  # noqa: SIM115
        with file.open(decompress=True) as stream:
            shutil.copyfileobj(stream, unpacked)
        unpacked.seek(0)
        archive = TarFileSystem(pa.PythonFile(unpacked, "r"), skip_instance_cache=True)
    return fs.PyFileSystem(fs.FSSpecHandler(archive))


def natural_order(name: str) -> list[str]:
    return [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", name)]
