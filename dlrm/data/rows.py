"""Encoded rows as NumPy arrays: what the encoder makes, the store holds and a batch views."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

if TYPE_CHECKING:
    from dlrm.batch import Batch


class Rows(NamedTuple):
    dense: np.ndarray
    """float32 [rows, dense]."""
    ids: np.ndarray
    """int32 [rows, tables], or with list columns all the bags end to end."""
    lengths: np.ndarray | None = None
    """int32 [rows, tables], with list columns: each bag's size."""
    starts: np.ndarray | None = None
    """int64 [rows], with list columns: where each row's ids begin."""
    labels: np.ndarray | None = None
    weights: np.ndarray | None = None

    def take(self, rows: np.ndarray) -> Rows:
        """A copy of the given rows."""
        dense, lengths, labels, weights = (
            array if array is None else array.take(rows, axis=0)
            for array in (self.dense, self.lengths, self.labels, self.weights)
        )
        assert dense is not None
        if lengths is None or self.starts is None:
            return Rows(dense, self.ids.take(rows, axis=0), None, None, labels, weights)
        ids, starts, sizes = _room_for(lengths)
        _copy_runs(self.ids, self.starts[rows], ids, starts, sizes)
        return Rows(dense, ids, lengths, starts, labels, weights)

    def batch(self, start: int = 0, stop: int | None = None) -> Batch:
        """A view of consecutive rows."""
        import torch

        from dlrm.batch import Batch

        span, offsets = slice(start, stop), None
        ids = self.ids[span]
        if self.lengths is not None and self.starts is not None:
            offsets = np.zeros(self.lengths[span].size + 1, np.int64)
            np.cumsum(self.lengths[span], out=offsets[1:])
            ids = self.ids[self.starts[span][:1].sum() :][: offsets[-1]]
        labels, weights = (a if a is None else a[span] for a in (self.labels, self.weights))
        optional = (a if a is None else torch.from_numpy(a) for a in (offsets, labels, weights))
        return Batch(torch.from_numpy(self.dense[span]), torch.from_numpy(ids), *optional)


def join_columns(
    dense: Sequence[np.ndarray],
    singles: Sequence[np.ndarray],
    bags: Sequence[tuple[np.ndarray, np.ndarray]],
) -> Rows:
    """Rows from groups of [columns, rows], and from each list column's lengths and ids."""
    values, ids = _transposed(dense, np.float32), _transposed(singles, np.int32)
    if not bags:
        return Rows(values, ids)
    rows, width = ids.shape
    lengths = np.ones((rows, width + len(bags)), np.int32)
    for n, (sizes, _) in enumerate(bags):
        lengths[:, width + n] = sizes
    flat, starts, _ = _room_for(lengths)
    cursor = starts.copy()
    for sizes, items in [(np.full(rows, width), ids.ravel()), *bags]:
        sizes = sizes.astype(np.int64)
        _copy_runs(items, np.cumsum(sizes) - sizes, flat, cursor, sizes)
        cursor += sizes
    return Rows(values, flat, lengths, starts)


def _transposed(groups: Sequence[np.ndarray], dtype: type) -> np.ndarray:
    columns: np.ndarray = np.concatenate(groups, dtype=dtype)
    return columns.T.copy()


def _room_for(lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Space for these bags' ids, and each row's start and size in it."""
    sizes = lengths.sum(axis=1, dtype=np.int64)
    return np.empty(sizes.sum(), np.int32), np.cumsum(sizes) - sizes, sizes


def _copy_runs(source: np.ndarray, *arguments: np.ndarray) -> None:
    from dlrm.kernels import ids

    source = source.view()
    source.flags.writeable = False  # As a store's are, so that the kernel compiles once.
    ids.copy_runs(source, *arguments)
