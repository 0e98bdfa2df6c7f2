"""The last step of preparing: encodes the parsed rows into the store's arrays."""

import hashlib
import os
from collections import defaultdict
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from dlrm.data.encode.columns import Columns
from dlrm.data.encode.encoder import Encoder
from dlrm.data.encode.rows import Rows
from dlrm.data.store.counting import Counted
from dlrm.data.store.fit import Fitted
from dlrm.data.store.spill import Spill
from dlrm.data.store.split import Fates, Split
from dlrm.data.store.store import rows_digest
from dlrm.data.threads import map_ahead

_SYNC_BYTES = 32 << 20


def write_rows(out: Path, fitted: Fitted, spill: Spill, split: Split) -> dict[str, Any]:
    """Writes a folder for each of the rows' fates, and describes them for the manifest."""
    encoder, final_encoder, _, counted = fitted
    first = Renumbering(encoder, spill)
    last = final_encoder and Renumbering(final_encoder, spill)

    def statistics(counted: Counted, columns: Columns, numbers: np.ndarray) -> np.ndarray:
        values = counted.values.take(numbers - counted.first, axis=1, mode="clip")
        if (uncounted := numbers < counted.first).any():
            tables = map(spill.tables.index, encoder.settings.categorical)
            keys = np.array([spill.keys(n, columns.ids[n][uncounted]) for n in tables])
            values[:, uncounted] = counted.stages[0].values(keys)
        return values

    def encode(block: tuple[Columns, Fates]) -> list[Rows]:
        columns, fates = block
        if counted:
            columns = columns._replace(statistics=statistics(counted, columns, fates.numbers))
        rows = first.encode(columns)
        valid = rows._replace(users=columns.users) if encoder.settings.user else rows
        parts = [rows.take(np.flatnonzero(fates.train)), valid.take(np.flatnonzero(fates.valid))]
        return [*parts, last.encode(columns.take(fates.held_out))] if last else parts

    with ExitStack() as stack:
        names = ["train", "valid", "held_out"][: 3 if last else 2]
        writers = [stack.enter_context(closing(_RowsWriter(out / name))) for name in names]

        def write(parts: list[Rows]) -> None:
            for writer, rows in zip(writers, parts, strict=True):
                writer.write(rows)

        list(map_ahead(write, map_ahead(encode, split.blocks(with_valid_files=True)), threads=1))
        return {name: writer.finish() for name, writer in zip(names, writers, strict=True)}


class Renumbering:
    """From places in the spill's dictionaries to an encoder's rows, for the tables that it kept."""

    def __init__(self, encoder: Encoder, spill: Spill) -> None:
        self._encoder, lookup = encoder, encoder.vocabularies
        place = {name: n for n, name in enumerate(spill.tables)}
        self._rows = {
            place[name]: None
            if hashed
            else lookup.rows(spill.dictionaries[place[name]].keys[None], n)[0]
            for n, (name, _, hashed, _) in enumerate(lookup.tables)
        }
        for name, table in encoder.settings.sequences.items():
            self._rows[place[name]] = self._rows[place[table]]

    def encode(self, columns: Columns) -> Rows:
        from dlrm.kernels.ids import gather

        def renumber(table: int, ids: np.ndarray, out: np.ndarray) -> None:
            if (row_of := rows.get(table)) is None:
                out[:] = ids
            else:
                gather(row_of, ids, out)

        rows = self._rows
        found = columns.renumbered(renumber)
        if len(kept := [n for n in rows if n < len(found.ids)]) < len(found.ids):
            found = found._replace(ids=found.ids[kept])
        return self._encoder.assemble(found)


class _RowsWriter:
    """Appends rows to one file per array."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir()
        self._folder = folder
        self._files: dict[str, BinaryIO] = {}
        self._hashes = defaultdict[str, Any](hashlib.sha256)
        self._arrays: dict[str, tuple[str, list[int]]] = {}
        self._clicks = self._ids = self._unsynced = 0
        self._syncs: list[Future[None]] = []
        self._syncer = ThreadPoolExecutor(1, "dlrm-data")

    def write(self, rows: Rows) -> None:
        assert rows.labels is not None
        self._clicks += int(np.count_nonzero(rows.labels))
        if rows.starts is not None:
            rows = rows._replace(starts=rows.starts + self._ids)
        for name, array in rows.arrays().items():
            if name not in self._files:
                self._files[name] = (self._folder / f"{name}.bin").open("wb")
                self._arrays[name] = array.dtype.str, [0, *array.shape[1:]]
            self._files[name].write(array.ravel().data)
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
        digest = rows_digest({name: self._hashes[name].digest() for name in self._arrays})
        return {"arrays": self._arrays, "clicks": self._clicks, "digest": digest}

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
