"""Encoded samples, and the shapes that a model is built from."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from torch import Tensor


class TableShape(NamedTuple):
    name: str
    rows: int
    ids_per_bag: float = 1.0
    """The mean. It sizes buffers and benchmarks, and has no effect on any parameter."""


class InputShape(NamedTuple):
    """One sample's inputs: how many dense values it has, and the tables that it indexes."""

    dense: int
    tables: tuple[TableShape, ...]


class Place(NamedTuple):
    """Where a device's share lies in a global batch."""

    first: int
    total: int
    """The global batch's samples."""


@dataclass(frozen=True, slots=True)
class Batch:
    """Samples as the model reads them. Each sample has one bag of ids per table.

    Ids count from 0 within their own table, and are ordered by sample, then by table.
    """

    dense: Tensor
    """float32 [samples, dense]."""
    ids: Tensor
    """int32 [samples, tables] when every bag holds one id, or else all the bags end to end."""
    offsets: Tensor | None = None
    """int64 [samples * tables + 1]: where each bag starts in `ids`. Ids past the end are unused."""
    labels: Tensor | None = None
    """float32 [samples], or [samples, labels] for several. NaN where one is missing."""
    weights: Tensor | None = None
    """float32 [samples]. Absent where all samples weigh the same."""
    place: Place | None = field(default=None, kw_only=True)
    """Absent where this is a whole batch."""

    def __len__(self) -> int:
        return self.dense.shape[0]

    def tensors(self) -> list[Tensor | None]:
        return [self.dense, self.ids, self.offsets, self.labels, self.weights]

    def map(self, change: Callable[[Tensor], Tensor]) -> "Batch":
        """The batch with `change` applied to each of its tensors."""
        dense, ids = change(self.dense), change(self.ids)
        others = (t if t is None else change(t) for t in self.tensors()[2:])
        return Batch(dense, ids, *others, place=self.place)

    @property
    def global_place(self) -> Place:
        return self.place or Place(0, len(self))

    def __getitem__(self, samples: slice) -> "Batch":
        """A view of consecutive samples. Ragged ids stay whole, so nothing is read to cut it."""
        start, stop, _ = samples.indices(len(self))
        if stop - start == len(self):
            return self
        if self.offsets is None:
            return self.map(lambda tensor: tensor[start:stop])
        tables = (len(self.offsets) - 1) // len(self)
        return Batch(
            self.dense[start:stop],
            self.ids,
            self.offsets[start * tables : stop * tables + 1],
            None if self.labels is None else self.labels[start:stop],
            None if self.weights is None else self.weights[start:stop],
        )

    def trimmed(self) -> "Batch":
        """The batch without the ids that its bags do not use. On a GPU, this waits for it."""
        if self.offsets is None:
            return self
        first, stop = int(self.offsets[0]), int(self.offsets[-1])
        offsets = self.offsets - first if first else self.offsets
        return replace(self, ids=self.ids[first:stop], offsets=offsets)
