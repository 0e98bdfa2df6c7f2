"""Maps ids to table rows. An id is known by its key, a 64-bit hash of its text."""

import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from dlrm.data.cells import buffers, plain

RESERVED_ROWS = 2
"""Row 0 is for missing ids, and row 1 for unknown and rare ones."""
_ARRAYS = ("keys", "slots", "text", "text_offsets")


class IdTable(NamedTuple):
    name: str
    rows: int
    hashed: bool
    ids_per_bag: float = 1.0


class Entries(NamedTuple):
    """Distinct ids."""

    keys: np.ndarray
    text: pa.Array

    @classmethod
    def none(cls) -> "Entries":
        return cls(np.empty(0, np.uint64), pa.array([], pa.large_string()))

    def take(self, positions: np.ndarray) -> "Entries":
        return Entries(self.keys[positions], self.text.take(positions))


def spelling_warning(column: str, integers_in: str, text_in: str, ids: pa.Array) -> list[str]:
    """For a column of integers, a note if these ids of it from elsewhere are mostly not."""
    some = [word for word in ids[:20].to_pylist() if word]
    words = [word for word in some if not word.lstrip("-").isdigit()]
    if 2 * len(words) <= len(some):
        return []
    return [
        f"warning: {column} holds integers in {integers_in}, but text such as {words[0]!r} in "
        f"{text_in}. Ids are compared as text: write them the same way in both, or set "
        "data.hex_ids=true if that text is these integers in hexadecimal"
    ]


class Dictionary:
    """Numbers ids as they arrive, from any thread."""

    def __init__(self) -> None:
        self._count = 0
        self._keys, self._slots = np.empty(0, np.uint64), np.zeros(1, np.int32)
        self._text = [Entries.none().text]
        self._lock = threading.Lock()

    def add(self, keys: np.ndarray, text: pa.Array) -> np.ndarray:
        """Each id's position."""
        from dlrm.kernels import ids

        with self._lock:
            if self._count + len(keys) > len(self._keys):
                room = 2 * (self._count + len(keys))
                self._slots, self._keys = _index(self._keys[: self._count], room)
            positions, firsts = ids.insert(keys, self._slots, self._keys, self._count)
            if len(firsts):
                self._count += len(firsts)
                self._text.append(_strings(*ids.copy_ids(*buffers(text), firsts)))
        return positions

    def entries(self) -> Entries:
        return Entries(self._keys[: self._count], pa.concat_arrays(self._text))


class Vocabularies:
    """All the id tables' lookups in four flat arrays, which are mapped from disk as they are."""

    def __init__(self, tables: Sequence[IdTable], arrays: Mapping[str, np.ndarray]) -> None:
        self.tables, self.arrays = list(tables), arrays
        spans, slots, keys = [], 0, 0
        for table in tables:
            count = 0 if table.hashed else table.rows - RESERVED_ROWS
            width = 0 if table.hashed else _slot_count(count)
            spans.append([table.rows, slots, slots + width, keys, keys + count])
            slots, keys = slots + width, keys + count
        self._spans = np.array(spans, np.int64).reshape(-1, 5)
        if (len(arrays["slots"]), len(arrays["keys"])) != (slots, keys):
            raise ValueError("the vocabularies do not match their tables")

    @classmethod
    def build(cls, tables: Sequence[IdTable], entries: Sequence[Entries]) -> "Vocabularies":
        """`entries` are the ids of each table that is not hashed, in the order of their rows."""
        slots = [_index(each.keys, len(each.keys))[0] for each in entries]
        entries = [Entries.none(), *entries]
        text, offsets = buffers(pa.concat_arrays([plain(each.text) for each in entries]))
        keys = np.concatenate([each.keys for each in entries])
        all_slots = np.concatenate([np.empty(0, np.int32), *slots])
        return cls(tables, dict(zip(_ARRAYS, [keys, all_slots, text, offsets], strict=True)))

    @classmethod
    def load(cls, tables: Sequence[IdTable], folder: Path) -> "Vocabularies":
        # Copy-on-write only so that Numba sees one array type. Nothing writes to them.
        return cls(tables, {n: np.asarray(np.load(folder / f"{n}.npy", "c")) for n in _ARRAYS})

    def save(self, folder: Path) -> None:
        for name, array in self.arrays.items():
            path = folder / f"{name}.npy"
            path.unlink(missing_ok=True)  # Someone may have the old file mapped.
            np.save(path, array)

    def rows(self, keys: np.ndarray, first_table: int = 0) -> np.ndarray:
        """The rows of `keys` [tables, ids], for consecutive tables."""
        from dlrm.kernels import ids

        spans = self._spans[first_table:]
        return ids.find_rows(keys, spans, self.arrays["slots"], self.arrays["keys"])

    def entries(self, table: int) -> Entries:
        start, stop = self._spans[table, 3:]
        text = _strings(self.arrays["text"], self.arrays["text_offsets"][start : stop + 1])
        return Entries(self.arrays["keys"][start:stop], text)


def _slot_count(room: int) -> int:
    """A power of two that leaves half the slots empty."""
    return 1 << max(2 * room - 1, 0).bit_length()


def _index(keys: np.ndarray, room: int) -> tuple[np.ndarray, np.ndarray]:
    from dlrm.kernels import ids

    slots = np.zeros(_slot_count(room), np.int32)
    known = np.empty(len(slots) // 2, np.uint64)
    ids.insert(keys, slots, known, 0)
    return slots, known


def _strings(data: np.ndarray, offsets: np.ndarray) -> pa.Array:
    parts = [None, pa.py_buffer(offsets), pa.py_buffer(data)]
    return pa.Array.from_buffers(pa.large_string(), len(offsets) - 1, parts)
