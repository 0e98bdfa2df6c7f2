"""The store: an encoder, and the rows that it encoded as flat memory-mapped files."""

import hashlib
import mmap
import os
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from dlrm.data.encoder import Encoder
from dlrm.data.manifest import opening, read_manifest
from dlrm.data.rows import Rows
from dlrm.data.samples import Samples
from dlrm.errors import DlrmError

MANIFEST = "store.json"
LOCK = "store.lock"
"""Marks a folder as ours from the first moment, while `MANIFEST` marks it as complete."""
_SYNC_BYTES = 32 << 20


def is_store(path: str | Path) -> bool:
    """Whether `prepare` made this folder. It may not have finished."""
    return (Path(path) / MANIFEST).is_file() or (Path(path) / LOCK).is_file()


@dataclass(frozen=True)
class Store:
    path: Path
    encoder: Encoder
    train: Samples
    valid: Samples
    fingerprint: str
    """Of the encoded rows and the fitted encoder: the same data gives the same one anywhere."""
    notes: list[str]

    @classmethod
    def open(cls, path: str | Path) -> "Store":
        path = Path(path)
        if not (path / MANIFEST).is_file():
            state = "an unfinished store: run prepare again" if is_store(path) else "not a store"
            raise DlrmError(f"{path} is {state}")
        with opening(path, "store"):
            content = read_manifest(path / MANIFEST)
            train, valid = (_map(path / name, content[name]) for name in ("train", "valid"))
            encoder = Encoder.load(path / "encoder")
            return cls(path, encoder, train, valid, content["fingerprint"], content["notes"])


def _map(folder: Path, content: Mapping[str, Any]) -> Samples:
    arrays: dict[str, np.ndarray] = {}
    for name, (dtype, shape) in content["arrays"].items():
        path = folder / f"{name}.bin"
        if path.stat().st_size != np.prod(shape) * np.dtype(dtype).itemsize:
            raise ValueError(f"{path} has the wrong size")
        with path.open("rb") as file:
            mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if all(shape) else None
        arrays[name] = np.ndarray(shape, dtype, mapped)
    return Samples(Rows(**arrays), content["clicks"])


class RowsWriter:
    """Appends rows to one file per array."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir()
        self._folder = folder
        self._files: dict[str, BinaryIO] = {}
        self._hashes = {name: hashlib.sha256() for name in Rows._fields}
        self._arrays: dict[str, tuple[str, list[int]]] = {}
        self._clicks = self._ids = self._unsynced = 0
        self._syncs: list[Future[None]] = []
        self._syncer = ThreadPoolExecutor(1, "dlrm-data")

    def write(self, rows: Rows) -> None:
        assert rows.labels is not None
        self._clicks += int(np.count_nonzero(rows.labels))
        if rows.starts is not None:
            rows = rows._replace(starts=rows.starts + self._ids)
        for name, array in rows._asdict().items():
            if array is None:
                continue
            if name not in self._files:
                self._files[name] = (self._folder / f"{name}.bin").open("wb")
                self._arrays[name] = array.dtype.str, [0, *array.shape[1:]]
            self._files[name].write(array.ravel())
            self._hashes[name].update(array.ravel())
            self._arrays[name][1][0] += len(array)
            self._unsynced += array.nbytes
        self._ids += len(rows.ids)
        if self._unsynced > _SYNC_BYTES:
            self._sync()

    def finish(self) -> dict[str, Any]:
        """Puts the files on disk, and describes them for the manifest."""
        self._sync()
        for sync in self._syncs:
            sync.result()
        digest = hashlib.sha256(b"".join(each.digest() for each in self._hashes.values()))
        return {"arrays": self._arrays, "clicks": self._clicks, "digest": digest.hexdigest()}

    def close(self) -> None:
        self._syncer.shutdown(cancel_futures=True)
        for file in self._files.values():
            file.close()

    def _sync(self) -> None:
        """The disk catches up while encoding goes on, so that little is left to wait for."""
        self._unsynced = 0
        for file in self._files.values():
            file.flush()
            self._syncs.append(self._syncer.submit(os.fsync, file.fileno()))
