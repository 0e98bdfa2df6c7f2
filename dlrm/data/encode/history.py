"""Tells rows that a model has learned from new ones, by a sample of their hashes."""

import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from dlrm.data.encode.columns import Columns

SKETCH_ROWS = 1 << 19
_ODD = np.uint64(0x9E3779B97F4A7C15)
_HASH_BITS = 62
_STRETCH_ROWS = 16


def row_hashes(columns: Columns, is_used: Sequence[bool]) -> np.ndarray:
    """An int64 for each row's values in the marked numeric columns, timestamps and id tables.

    The label is no part of it, since a later export may have seen a later click.
    """
    values = [
        *columns.numbers.view(np.uint32),
        *np.nan_to_num(columns.seconds * 1000).round().astype(np.int64).view(np.uint64),
    ]
    for lengths, keys in columns.by_table():
        if lengths is not None:
            sums = np.concatenate([np.zeros(1, np.uint64), np.cumsum(keys)])
            keys = np.diff(sums[np.append(0, lengths.cumsum())])
        values.append(keys)
    return combine_hashes(itertools.compress(values, is_used), columns.ids.shape[1])


def combine_hashes(columns: Iterable[np.ndarray], rows: int) -> np.ndarray:
    hashes = np.ones(rows, np.uint64)
    for value in columns:
        hashes += value
        hashes *= _ODD
    hashes ^= hashes >> np.uint64(29)
    return (hashes * _ODD >> np.uint64(64 - _HASH_BITS)).view(np.int64)


class Sketch(NamedTuple):
    """The hashes below `limit` of some rows, in their order. Up to `SKETCH_ROWS`, that is all."""

    hashes: np.ndarray = np.empty(0, np.int64)
    limit: int = 1 << _HASH_BITS

    @classmethod
    def of(cls, blocks: Iterable[np.ndarray], limit: int = 1 << _HASH_BITS) -> "Sketch":
        kept, count = [np.empty(0, np.int64)], 0
        for hashes in blocks:
            kept.append(hashes[hashes < limit])
            count += len(kept[-1])
            while count > SKETCH_ROWS:
                limit //= 2
                kept = [own[own < limit] for own in kept]
                count = sum(map(len, kept))
        return cls(np.concatenate(kept), limit)

    def overlaps(self, other: "Sketch") -> bool:
        """Whether they share more than chance explains. Where many rows look alike, only whole
        stretches of them tell."""
        limit = min(self.limit, other.limit)
        both = [each.hashes[each.hashes < limit] for each in (self, other)]
        return _share_many(*both) or _share_many(*map(_stretches, both))


def _stretches(hashes: np.ndarray) -> np.ndarray:
    count = max(len(hashes) - _STRETCH_ROWS + 1, 0)
    return combine_hashes((hashes[n:][:count].view(np.uint64) for n in range(_STRETCH_ROWS)), count)


def _share_many(ours: np.ndarray, theirs: np.ndarray) -> bool:
    if not len(ours) or not len(theirs):
        return False
    ratio = len(theirs) / len(ours)
    ours, counts = np.unique(ours, return_counts=True)
    theirs, their_counts = np.unique(theirs, return_counts=True)
    # Good and Turing: a new row matches one seen just once as often as rows were seen twice.
    singles, doubles = ours[counts == 1], np.count_nonzero(counts == 2)
    # Where ours repeat too much to tell, the chance follows from the pairs among theirs.
    pairs = their_counts @ (their_counts - 1) / 2
    return any(
        _are_in(theirs, rows).sum() > 3 * (seen + 3 * seen**0.5 + 4) * scale + 8
        for rows, seen, scale in ((singles, doubles, ratio), (ours, pairs, 1 / ratio))
    )


class Overlap:
    """Finds the rows among `rows` that none of the `known` sketches can hold."""

    def __init__(self, known: Iterable[Sketch], rows: Sketch) -> None:
        self._known: list[Sketch] = []
        for sketch in known:
            if sketch.overlaps(rows):
                self._known.append(Sketch(np.sort(sketch.hashes), sketch.limit))
                rows = Sketch(rows.hashes[self.is_new(rows.hashes)], min(rows.limit, sketch.limit))
        self.new_rows = rows

    def __bool__(self) -> bool:
        return bool(self._known)

    def is_new(self, hashes: np.ndarray) -> np.ndarray:
        """Beyond a sketch's limit nobody knows, so such rows do not count as new."""
        is_new = np.ones(len(hashes), bool)
        for known, limit in self._known:
            is_new &= (hashes < limit) & ~_are_in(hashes, known)
        return is_new


class History(NamedTuple):
    """The rows that a model has learned, through all the runs that led to it."""

    unhashed: Sequence[str]
    """The columns that the hashes leave out: training may drop them, or they tell files apart."""
    latest: Sketch = Sketch()
    """The last run's rows. They are kept apart, as the next run is likeliest to repeat them."""
    earlier: Sketch = Sketch()

    def with_run(self, rows: Sketch) -> "History":
        added = Overlap([self.earlier], self.latest).new_rows
        earlier = Sketch.of(
            [self.earlier.hashes, added.hashes], min(self.earlier.limit, added.limit)
        )
        return History(self.unhashed, rows, earlier)


def _are_in(hashes: np.ndarray, ascending: np.ndarray) -> np.ndarray:
    return np.searchsorted(ascending, hashes) < np.searchsorted(ascending, hashes, "right")


def has_copies(hashes: np.ndarray, labels: np.ndarray) -> bool:
    """Whether rows were logged or exported twice. Rows that only look alike differ in label.

    Each of the `labels` is cut into two classes at its mean, and the most evenly cut one is used.
    """
    known = np.nan_to_num(np.atleast_2d(labels))
    classes = known > known.mean(axis=1, keepdims=True, dtype=np.float64)
    labels = classes[np.abs(classes.mean(axis=1) - 0.5).argmin()]
    _, places, counts = np.unique(hashes, return_inverse=True, return_counts=True)
    for side in {1, int(labels.mean() < 0.5)}:
        own = np.bincount(places, labels == side)
        twins = own[counts > 1].sum()
        mixed, others = own[own < counts].sum(), 1 - own.sum() / len(labels)
        if twins >= max(10, own.sum() / 50) and mixed < others * twins / 10:
            # Or the label follows from a few values. Those recur often, and unevenly.
            is_even = len(counts) > 200 and np.bincount(counts).max() > 0.9 * len(counts)
            return bool(is_even or 3 * len(counts) > len(hashes))
    return False
