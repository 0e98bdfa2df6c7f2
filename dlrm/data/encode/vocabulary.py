"""Maps ids to table rows. An id is known by its key, a 64-bit hash of its text."""

import threading
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from dlrm.data.schema.column_parsers import buffers, plain

UNKNOWN_ROW, RESERVED_ROWS = 1, 2
"""Row 0 is for missing ids, and row 1 for unknown and rare ones."""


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
                self._slots, self._keys = build_index(self._keys[: self._count], room)
            positions, firsts = ids.insert(keys, self._slots, self._keys, self._count)
            if len(firsts):
                self._count += len(firsts)
                self._text.append(_strings(*ids.copy_ids(*buffers(text), firsts)))
        return positions

    def __len__(self) -> int:
        return self._count

    @property
    def keys(self) -> np.ndarray:
        return self._keys[: self._count]

    def entries(self, start: int = 0) -> Entries:
        """The ids from a position on."""
        text = pa.chunked_array(self._text).slice(start)
        return Entries(self.keys[start:], plain(text))


class Vocabularies:
    """All the id tables' lookups in a few flat arrays, which are mapped from disk as they are."""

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
    def build(
        cls, tables: Sequence[IdTable], known: Sequence[tuple[Entries, np.ndarray]]
    ) -> "Vocabularies":
        """`known` has the ids and ages of each table that is not hashed, in the order of rows."""
        sizes = (len(ages) + RESERVED_ROWS for _, ages in known)
        tables = [table if table.hashed else table._replace(rows=next(sizes)) for table in tables]
        slots = [np.empty(0, np.int32), *(build_index(e.keys, len(e.keys))[0] for e, _ in known)]
        entries, ages = zip((Entries.none(), np.empty(0, np.int32)), *known, strict=True)
        text, offsets = buffers(pa.concat_arrays([plain(each.text) for each in entries]))
        arrays = {
            "keys": np.concatenate([each.keys for each in entries]),
            "slots": np.concatenate(slots),
            "ages": np.concatenate(ages),
        }
        return cls(tables, arrays | {"text": text, "text_offsets": offsets})

    def rows(self, keys: np.ndarray, first_table: int = 0) -> np.ndarray:
        """The rows of `keys` [tables, ids], for consecutive tables."""
        from dlrm.kernels import ids

        spans = self._spans[first_table:]
        return ids.find_rows(keys, spans, self.arrays["slots"], self.arrays["keys"])

    def entries(self, table: int) -> Entries:
        start, stop = self._spans[table, 3:]
        text = _strings(self.arrays["text"], self.arrays["text_offsets"][start : stop + 1])
        return Entries(self.arrays["keys"][start:stop], text)

    def ages(self, table: int) -> np.ndarray:
        """For each id, how many runs ago it was last seen."""
        return self.arrays["ages"][slice(*self._spans[table, 3:])]


def _slot_count(room: int) -> int:
    """A power of two that leaves half the slots empty."""
    return 1 << max(2 * room - 1, 0).bit_length()


def build_index(keys: np.ndarray, room: int) -> tuple[np.ndarray, np.ndarray]:
    """The slots and keys of a dictionary of these distinct keys, which has `room` in all."""
    from dlrm.kernels import ids

    slots = np.zeros(_slot_count(room), np.int32)
    known = np.empty(len(slots) // 2, np.uint64)
    ids.insert(keys, slots, known, 0)
    return slots, known


def number_keys(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each key's place among the distinct keys, and those: `np.unique` without the sort."""
    from dlrm.kernels import ids

    slots, known = build_index(keys[:0], len(keys))
    places, firsts = ids.insert(keys, slots, known, 0)
    return places.astype(np.int64), keys[firsts]


def _strings(data: np.ndarray, offsets: np.ndarray) -> pa.Array:
    parts = [None, pa.py_buffer(offsets), pa.py_buffer(data)]
    return pa.Array.from_buffers(pa.large_string(), len(offsets) - 1, parts)
