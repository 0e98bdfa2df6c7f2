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
    dim: int | None = None
    """The width of a row, where it is not the model's. A projection makes up the difference."""
    collisions: int = 0
    """If not 0, a row is `quotient[id // collisions] * remainder[id % collisions]`."""
    frozen: bool = False
    weighted: bool = False
    """Whether each id counts by its value in `Batch.id_weights`."""
    scale: float = 1.0
    """What the rows are multiplied by on their way to the network."""


class SequenceShape(NamedTuple):
    """An ordered list of up to `length` ids of the table that is named `table`."""

    name: str
    table: str
    length: int


class InputShape(NamedTuple):
    """One sample's inputs: how many dense values it has, and the tables that it indexes."""

    dense: int
    tables: tuple[TableShape, ...]
    sequences: tuple[SequenceShape, ...] = ()


class Place(NamedTuple):
    """Where a device's share lies in a global batch."""

    first: int
    total: int
    """The global batch's samples."""


class Bags(NamedTuple):
    """What one lookup sums. The fields are as in `Batch`."""

    ids: Tensor
    offsets: Tensor | None = None
    weights: Tensor | None = None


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
    id_weights: Tensor | None = field(default=None, kw_only=True)
    """float32, shaped like `ids`, where a table is weighted. Other tables' values are not read."""
    sequences: tuple[Tensor, ...] = field(default=(), kw_only=True)
    """Each int32 [samples, length], with the latest id last and -1 before the first.

    One that is the same in all samples may be [1, length], and is then looked up once.
    """
    bags: tuple[Bags, ...] = field(default=(), kw_only=True)
    """In place of the ids, once a model that needs several lookups has split the batch."""
    place: Place | None = field(default=None, kw_only=True)
    """Absent where this is a whole batch."""

    def __len__(self) -> int:
        return self.dense.shape[0]

    def tensors(self) -> list[Tensor | None]:
        fixed = self.dense, self.ids, self.offsets, self.labels, self.weights, self.id_weights
        return [*fixed, *self.sequences, *(tensor for bags in self.bags for tensor in bags)]

    def bags_of(self, matrix: int) -> Bags:
        """What the model's matrix of that number looks up."""
        return self.bags[matrix] if self.bags else Bags(self.ids, self.offsets)

    def with_ids(self, matrix: int, ids: Tensor) -> "Batch":
        """The batch with other ids in that matrix's bags."""
        if not self.bags:
            return replace(self, ids=ids)
        bags = (own._replace(ids=ids) if n == matrix else own for n, own in enumerate(self.bags))
        return replace(self, bags=tuple(bags))

    def map(self, change: Callable[[Tensor], Tensor]) -> "Batch":
        """The batch with `change` applied to each of its tensors, in the order of `tensors`."""

        def optional(tensor: Tensor | None) -> Tensor | None:
            return tensor if tensor is None else change(tensor)

        return Batch(
            change(self.dense),
            change(self.ids),
            optional(self.offsets),
            optional(self.labels),
            optional(self.weights),
            id_weights=optional(self.id_weights),
            sequences=tuple(map(change, self.sequences)),
            bags=tuple(Bags(change(ids), *map(optional, rest)) for ids, *rest in self.bags),
            place=self.place,
        )

    @property
    def global_place(self) -> Place:
        return self.place or Place(0, len(self))

    def __getitem__(self, samples: slice) -> "Batch":
        """A view of consecutive samples. Ragged ids stay whole, so nothing is read to cut it."""
        start, stop, _ = samples.indices(len(self))
        if stop - start == len(self):
            return self

        def cut(tensor: Tensor) -> Tensor:
            return tensor[start:stop] if len(tensor) == len(self) else tensor

        if self.offsets is None:
            return self.map(cut)
        tables = (len(self.offsets) - 1) // len(self)
        offsets = self.offsets[start * tables : stop * tables + 1]
        return replace(self.map(cut), ids=self.ids, offsets=offsets, id_weights=self.id_weights)

    def trimmed(self) -> "Batch":
        """The batch without the ids that its bags do not use. On a GPU, this waits for it."""
        if self.offsets is None:
            return self
        first, stop = int(self.offsets[0]), int(self.offsets[-1])
        offsets = self.offsets - first if first else self.offsets
        id_weights = None if self.id_weights is None else self.id_weights[first:stop]
        return replace(self, ids=self.ids[first:stop], offsets=offsets, id_weights=id_weights)
