"""Encoded rows as NumPy arrays: what the encoder makes, the store holds and a batch views."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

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
    users: np.ndarray | None = None
    """int64 [rows], in validation rows where `data.user` is set: a hash of each row's user."""

    @classmethod
    def joined(cls, blocks: Sequence[Rows]) -> Rows:
        if len(blocks) == 1:
            return blocks[0]
        arrays: list[Any] = [
            a[0] if a[0] is None else np.concatenate(a) for a in zip(*blocks, strict=True)
        ]
        rows = cls(*arrays)
        return rows if rows.lengths is None else rows._replace(starts=_starts(rows.lengths))

    def take(self, rows: np.ndarray) -> Rows:
        """A copy of the given rows."""
        dense, lengths, *others = (
            array if array is None else array.take(rows, axis=0)
            for array in (self.dense, self.lengths, self.labels, self.weights, self.users)
        )
        assert dense is not None
        if lengths is None or self.starts is None:
            return Rows(dense, self.ids.take(rows, axis=0), None, None, *others)
        ids = gather_runs(self.ids, self.starts[rows], sizes := lengths.sum(axis=1))
        return Rows(dense, ids, lengths, sizes.cumsum() - sizes, *others)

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
    bag_lengths: np.ndarray,
    items: np.ndarray,
) -> Rows:
    """Rows from groups of [columns, rows], and from the list columns' lengths and ids."""
    values, ids = _transposed(dense, np.float32), _transposed(singles, np.int32)
    if not len(bag_lengths):
        return Rows(values, ids)
    rows, width = ids.shape
    lengths = np.hstack([np.ones((rows, width), np.int32), bag_lengths.T])
    sizes = np.vstack([np.full(rows, width), bag_lengths], dtype=np.int64)
    starts = sizes.cumsum().reshape(sizes.shape) - sizes
    flat = gather_runs(np.append(ids, items), starts.T.ravel(), sizes.T.ravel())
    return Rows(values, flat, lengths, _starts(lengths))


def _transposed(groups: Sequence[np.ndarray], dtype: type) -> np.ndarray:
    columns: np.ndarray = np.concatenate(groups, dtype=dtype)
    return columns.T.copy()


def _starts(lengths: np.ndarray) -> np.ndarray:
    sizes = lengths.sum(axis=1, dtype=np.int64)
    return sizes.cumsum() - sizes


def gather_runs(ids: np.ndarray, starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """`ids[start : start + length]` for each run, end to end."""
    from dlrm.kernels.ids import gather_runs

    ids = ids.view()
    ids.flags.writeable = False  # As a store's are, so that the kernel compiles once.
    return gather_runs(ids, starts, lengths.astype(np.int64, copy=False))
