"""Encoded rows as NumPy arrays: what the encoder makes, the store holds and a batch views."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

if TYPE_CHECKING:
    from dlrm.batch import Batch

_SEQUENCE = "sequence_"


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
    id_weights: np.ndarray | None = None
    """float32, beside `ids`, where a list is weighted."""
    sequences: tuple[np.ndarray, ...] = ()
    """As in `Batch`. One that all rows share has one row, and only `take` cannot bear that."""

    def arrays(self) -> dict[str, np.ndarray]:
        """Those that are present, by name."""
        named = self._asdict()
        named |= {f"{_SEQUENCE}{n}": array for n, array in enumerate(named.pop("sequences"))}
        return {name: array for name, array in named.items() if array is not None}

    @classmethod
    def of(cls, arrays: Mapping[str, np.ndarray]) -> Rows:
        """The inverse of `arrays`."""
        fields: dict[str, Any] = {n: a for n, a in arrays.items() if not n.startswith(_SEQUENCE)}
        return cls(**fields, sequences=tuple(arrays[n] for n in arrays if n not in fields))

    @property
    def shares_a_sequence(self) -> bool:
        return any(len(array) < len(self.dense) for array in self.sequences)

    @classmethod
    def joined(cls, blocks: Sequence[Rows]) -> Rows:
        if len(blocks) == 1:
            return blocks[0]
        each = [block._unshared().arrays() for block in blocks]
        rows = cls.of({name: np.concatenate([own[name] for own in each]) for name in each[0]})
        return rows if rows.lengths is None else rows._replace(starts=_starts(rows.lengths))

    def _unshared(self) -> Rows:
        whole = (np.broadcast_to(a, (len(self.dense), a.shape[1])) for a in self.sequences)
        return self._replace(sequences=tuple(whole)) if self.sequences else self

    def take(self, rows: np.ndarray) -> Rows:
        """A copy of the given rows."""
        dense, lengths, labels, weights, users = (
            array if array is None else array.take(rows, axis=0)
            for array in (self.dense, self.lengths, self.labels, self.weights, self.users)
        )
        assert dense is not None
        rest, sequences = (labels, weights, users), tuple(a.take(rows, 0) for a in self.sequences)
        if lengths is None or self.starts is None:
            return Rows(dense, self.ids.take(rows, axis=0), None, None, *rest, None, sequences)
        runs = self.starts[rows], (sizes := lengths.sum(axis=1))
        ids = gather_runs(self.ids, *runs)
        id_weights = None if self.id_weights is None else gather_runs(self.id_weights, *runs)
        return Rows(dense, ids, lengths, sizes.cumsum() - sizes, *rest, id_weights, sequences)

    def batch(self, start: int = 0, stop: int | None = None) -> Batch:
        """A view of consecutive rows."""
        import torch

        from dlrm.batch import Batch

        span, offsets = slice(start, stop), None
        of_ids = span
        if self.lengths is not None and self.starts is not None:
            offsets = np.zeros(self.lengths[span].size + 1, np.int64)
            np.cumsum(self.lengths[span], out=offsets[1:])
            first = self.starts[span][:1].sum()
            of_ids = slice(first, first + offsets[-1])
        id_weights = None if self.id_weights is None else torch.from_numpy(self.id_weights[of_ids])
        labels, weights = (a if a is None else a[span] for a in (self.labels, self.weights))
        optional = (a if a is None else torch.from_numpy(a) for a in (offsets, labels, weights))
        sequences = (a[span] if len(a) == len(self.dense) else a for a in self.sequences)
        return Batch(
            torch.from_numpy(self.dense[span]),
            torch.from_numpy(self.ids[of_ids]),
            *optional,
            id_weights=id_weights,
            sequences=tuple(map(torch.from_numpy, sequences)),
        )


def join_columns(
    dense: Sequence[np.ndarray],
    singles: Sequence[np.ndarray],
    bag_lengths: np.ndarray,
    items: np.ndarray,
    item_weights: np.ndarray | None = None,
) -> Rows:
    """Rows from groups of [columns, rows], and from the list columns' lengths, ids and weights."""
    values, ids = _transposed(dense, np.float32), _transposed(singles, np.int32)
    if not len(bag_lengths):
        return Rows(values, ids)
    rows, width = ids.shape
    lengths = np.hstack([np.ones((rows, width), np.int32), bag_lengths.T])
    sizes = np.vstack([np.full(rows, width), bag_lengths], dtype=np.int64)
    starts = sizes.cumsum().reshape(sizes.shape) - sizes
    runs = starts.T.ravel(), sizes.T.ravel()
    joined = Rows(values, gather_runs(np.append(ids, items), *runs), lengths, _starts(lengths))
    if item_weights is None:
        return joined
    weights = np.append(np.ones(ids.size, np.float32), item_weights)
    return joined._replace(id_weights=gather_runs(weights, *runs))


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
