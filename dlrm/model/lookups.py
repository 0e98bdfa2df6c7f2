"""Histories, weighted lists and compact tables, in terms of plain lookups.

A batch is split into the bags that each matrix sums, and those sums are combined into the network's
features. So the kernels, the exchanges and the optimizer know of none of this.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from dlrm.batch import Bags, Batch, InputShape
from dlrm.model.boundary import History
from dlrm.model.embeddings import Embeddings, bag_numbers, sum_bags
from dlrm.model.fused import FusedModule
from dlrm.model.layout import stored_parts
from dlrm.model.mlp import Linear


class _Read(NamedTuple):
    """Some tables' bags, or one sequence's ids, that are looked up in the same way."""

    matrix: int
    factored: bool
    """Whether each id has a quotient and a remainder."""
    weighted: bool
    tables: tuple[int, ...]
    sequence: int | None = None

    def pools_late(self, batch: Batch) -> bool:
        """Whether each id is looked up alone, since its row changes before its bag is summed."""
        has_bags = self.sequence is None and batch.offsets is not None
        return self.weighted or (self.factored and has_bags)


class _Ids(NamedTuple):
    """A read's part of a batch. All but `lengths` broadcast against `ids`."""

    ids: Tensor
    tables: Tensor
    weights: Tensor | None = None
    lengths: Tensor | None = None
    """Each bag's, unless all hold one id."""


class Lookups(FusedModule):
    """`split` comes before the matrices' lookups, and `combine` after them.

    A table that is frozen, or of another width than `dim`, has a projection: a `Linear` to `dim`
    with no bias.
    """

    def __init__(self, shape: InputShape, matrices: Sequence[Embeddings], dim: int) -> None:
        super().__init__()
        self.shape, self.dim, self._matrices = shape, dim, len(matrices)
        self.projections = nn.ModuleDict()
        self._is_scaled = any(table.scale != 1 for table in shape.tables)
        places = {name: n for n, matrix in enumerate(matrices) for name in matrix.spans}
        alike: dict[tuple[int, bool, bool], list[int]] = {}
        facts, sequences = [], []
        for number, table in enumerate(shape.tables):
            first, *_ = parts = stored_parts(table, dim)
            place = places[first.name]
            alike.setdefault((place, bool(table.collisions), table.weighted), []).append(number)
            starts = (matrices[place].spans[part.name].start for part in (first, parts[-1]))
            facts.append([table.rows, table.collisions, *starts, len(matrices[place].weight)])
            if table.frozen or table.dim not in (None, dim):
                self.projections[str(number)] = Linear(matrices[place].dim, dim, bias=False)
            sequences += [
                _Read(place, bool(table.collisions), False, (number,), n)
                for n, sequence in enumerate(shape.sequences)
                if sequence.table == table.name
            ]
        if len(sequences) < len(shape.sequences):
            raise ValueError("each sequence's `table` must name one of the tables")
        self._reads = [_Read(*kind, tuple(tables)) for kind, tables in alike.items()] + sequences
        # No buffers, since a batch may be split on the host.
        cpu = torch.device("cpu")
        columns = [torch.tensor(read.tables, device=cpu) for read in self._reads]
        self._constants = {cpu: [torch.tensor(facts, device=cpu).T.contiguous(), *columns]}

    def split(self, batch: Batch) -> Batch:
        """The batch with `bags`: each matrix's, then those of each read that pools late.

        With ragged ids on a GPU, this may wait for it.
        """
        if not torch.compiler.is_exporting():
            batch = self._checked(batch.trimmed())
        if (device := batch.ids.device) not in self._constants:
            self._constants[device] = [t.to(device) for t in self._constants[torch.device("cpu")]]
        facts, *columns = self._constants[device]
        segments: list[list[tuple[Tensor, Tensor | None]]] = [[] for _ in range(self._matrices)]
        late = []
        for read, (ids, tables, weights, lengths) in zip(
            self._reads, self._select(batch, columns), strict=True
        ):
            if read.pools_late(batch):
                late.append(_late_bags(ids.numel(), lengths, weights, device))
                lengths = None
            sizes, collisions, starts, remainder_starts, outside = facts[:, tables]
            parts = [ids + starts]
            if read.factored:
                parts = [ids // collisions + starts, ids % collisions + remainder_starts]
            # An id outside its table is sent past the last row, where the lookup refuses it.
            inside = (ids >= 0) & (ids < sizes)
            segments[read.matrix] += [(p.where(inside, outside).flatten(), lengths) for p in parts]
        bags = (*(_joined(own, device) for own in segments), *late)
        return replace(batch, ids=batch.ids.new_empty(0), id_weights=None, bags=bags)

    def _checked(self, batch: Batch) -> Batch:
        shapes = [tuple(ids.shape) for ids in batch.sequences]
        lengths = [sequence.length for sequence in self.shape.sequences]
        rows_fit = all(shape[0] in (1, len(batch)) for shape in shapes)
        if [shape[1:] for shape in shapes] != [(n,) for n in lengths] or not rows_fit:
            raise ValueError(f"the sequences must be {lengths} ids long, but they are {shapes}")
        is_weighted = any(table.weighted for table in self.shape.tables)
        if is_weighted and (batch.id_weights is None or batch.id_weights.shape != batch.ids.shape):
            raise ValueError("a table is weighted, so each id needs a value in id_weights")
        if (offsets := batch.offsets) is not None and (
            offsets[-1] != len(batch.ids) or (offsets.diff() < 0).any()
        ):
            raise IndexError("offsets must rise, and stay within the ids")
        return batch

    def _select(self, batch: Batch, columns: Sequence[Tensor]) -> Iterator[_Ids]:
        count, offsets = len(self.shape.tables), batch.offsets
        ids, weights = batch.ids, batch.id_weights
        if offsets is not None:
            tables, lengths = bag_numbers(offsets, ids.shape[0]) % count, offsets.diff()
        for read, own in zip(self._reads, columns, strict=True):
            own_weights, is_all = weights if read.weighted else None, len(read.tables) == count
            if read.sequence is not None:  # Padding reads the row for missing ids.
                yield _Ids(batch.sequences[read.sequence].clamp(min=0), own)
            elif offsets is None:
                picked = slice(None) if is_all else own
                if own_weights is not None:
                    own_weights = own_weights.view(-1, count)[:, picked]
                yield _Ids(ids.view(-1, count)[:, picked], own, own_weights)
            elif is_all:
                yield _Ids(ids, tables, own_weights, lengths)
            else:
                is_own = own.new_zeros(count).index_fill(0, own, 1)
                kept = is_own[tables].nonzero()[:, 0]
                own_weights = own_weights if own_weights is None else own_weights[kept]
                own_lengths = lengths.view(-1, count)[:, own].flatten()
                yield _Ids(ids[kept], tables[kept], own_weights, own_lengths)

    def combine(self, batch: Batch, sums: Sequence[Tensor]) -> tuple[Tensor, dict[str, History]]:
        """The summed bags [samples, tables, dim] and the sequences, from each matrix's sums."""
        samples, late = batch.dense.shape[0], iter(batch.bags[self._matrices :])
        pools = [next(late) if read.pools_late(batch) else None for read in self._reads]
        sizes: list[list[int]] = [[] for _ in sums]
        for read, pool in zip(self._reads, pools, strict=True):
            size = samples * len(read.tables) if pool is None else pool.ids.shape[0]
            size = size if read.sequence is None else batch.sequences[read.sequence].numel()
            sizes[read.matrix] += [size] * (1 + read.factored)
        segments = [iter(s.split(own) if own else ()) for s, own in zip(sums, sizes, strict=True)]

        blocks, sequences = [], {}
        for read, pool in zip(self._reads, pools, strict=True):
            vectors = next(segments[read.matrix])
            if read.factored:
                vectors = vectors * next(segments[read.matrix])
            if pool is not None:
                vectors = sum_bags(vectors, pool, self.kernel_set(vectors))
            if read.sequence is None:
                blocks.append(vectors.view(samples, len(read.tables), vectors.shape[1]))
                continue
            ids = batch.sequences[read.sequence]
            vectors = self._projected(read.tables[0], vectors).view(*ids.shape, self.dim)
            history = History(vectors.expand(samples, -1, -1), (ids >= 0).expand(samples, -1))
            sequences[self.shape.sequences[read.sequence].name] = history
        return self._in_order(blocks), sequences

    def _in_order(self, blocks: Sequence[Tensor]) -> Tensor:
        if len(blocks) == 1 and not (self.projections or self._is_scaled):
            return blocks[0]
        by_table = {
            table: self._projected(table, vectors)
            for read, block in zip(self._reads, blocks, strict=False)
            for table, vectors in zip(read.tables, block.unbind(1), strict=True)
        }
        return torch.stack([by_table[table] for table in range(len(by_table))], 1)

    def _projected(self, table: int, vectors: Tensor) -> Tensor:
        key, scale = str(table), self.shape.tables[table].scale
        vectors = vectors if scale == 1 else vectors * scale
        return self.projections[key](vectors.contiguous()) if key in self.projections else vectors


def _late_bags(
    count: int, lengths: Tensor | None, weights: Tensor | None, device: torch.device
) -> Bags:
    offsets = None if lengths is None else functional.pad(lengths.cumsum(0), (1, 0))
    weights = weights if weights is None else weights.flatten()
    return Bags(torch.arange(count, device=device), offsets, weights)


def _joined(segments: Sequence[tuple[Tensor, Tensor | None]], device: torch.device) -> Bags:
    """One matrix's bags, from its reads' rows and lengths."""
    if not segments:
        return Bags(torch.empty(0, dtype=torch.int64, device=device))
    rows = torch.cat([rows for rows, _ in segments])
    if all(lengths is None for _, lengths in segments):
        return Bags(rows)
    every = [torch.ones_like(own) if lengths is None else lengths for own, lengths in segments]
    return Bags(rows, torch.cat([rows.new_zeros(1), *every]).cumsum(0))
