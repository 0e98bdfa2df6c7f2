"""Histories, weighted lists and compact tables, in terms of plain lookups.

A batch is split into the bags that each matrix sums, and those sums are combined into the network's
features. So the kernels, the exchanges and the optimizer know of none of this.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from dlrm.batch import Bags, Batch, InputShape
from dlrm.kernels import kernels_for
from dlrm.model.boundary import History
from dlrm.model.embeddings import Embeddings, exportable_locate, sum_bags, table_numbers
from dlrm.model.fused import FusedModule
from dlrm.model.layout import read_kind, stored_parts
from dlrm.model.mlp import Linear
from dlrm.model.segments import split_rows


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


class _Constants(NamedTuple):
    """A read's tables, as int64 tensors."""

    numbers: Tensor
    starts: Tensor
    """As `locate` takes them. Factored tables count their ids end to end, since ids are no rows."""
    factors: Tensor
    """[3, tables]: the collisions, and the first rows of the quotient and of the remainder."""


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
        alike: dict[tuple[int, bool, bool], list[int]] = {}
        places = {name: n for n, matrix in enumerate(matrices) for name in matrix.spans}
        sequences = []
        for number, table in enumerate(shape.tables):
            place = places[stored_parts(table, dim)[0].name]
            alike.setdefault((place, *read_kind(table)), []).append(number)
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
        constants = [self._constants_of(read, matrices[read.matrix]) for read in self._reads]
        self._constants = {torch.device("cpu"): constants}

    def _constants_of(self, read: _Read, matrix: Embeddings) -> _Constants:
        tables = [self.shape.tables[number] for number in read.tables]
        parts = [stored_parts(table, self.dim) for table in tables]
        firsts, lasts = ([matrix.spans[own[n].name].start for own in parts] for n in (0, -1))
        # The layout puts a read's tables one after another.
        starts = [*accumulate((table.rows for table in tables), initial=firsts[0])]
        factors = [table.collisions for table in tables], firsts, lasts
        return _Constants(*(torch.tensor(v, device="cpu") for v in (read.tables, starts, factors)))

    def check(self, batch: Batch) -> None:
        shapes = [tuple(ids.shape) for ids in batch.sequences]
        lengths = [sequence.length for sequence in self.shape.sequences]
        rows_fit = all(shape[0] in (1, len(batch)) for shape in shapes)
        if [shape[1:] for shape in shapes] != [(n,) for n in lengths] or not rows_fit:
            raise ValueError(f"the sequences must be {lengths} ids long, but they are {shapes}")
        is_weighted = any(table.weighted for table in self.shape.tables)
        if is_weighted and (batch.id_weights is None or batch.id_weights.shape != batch.ids.shape):
            raise ValueError("a table is weighted, so each id needs a value in id_weights")

    def split(self, batch: Batch) -> Batch:
        """The batch with `bags`: each matrix's, then those of each read that pools late.

        With ragged ids on a GPU, this may wait for it.
        """
        if not torch.compiler.is_exporting():
            batch = _trimmed(batch)
        device, locate = batch.ids.device, self._locate_for(batch)
        if device not in self._constants:
            on_host = self._constants[torch.device("cpu")]
            self._constants[device] = [_Constants(*(t.to(device) for t in c)) for c in on_host]
        constants = self._constants[device]
        segments: list[list[Bags]] = [[] for _ in range(self._matrices)]
        late = []
        for read, (_, starts, factors), (ids, offsets, weights) in zip(
            self._reads, constants, self._select(batch, constants), strict=True
        ):
            parts = [rows := locate(ids, offsets, starts)]
            if read.factored:
                tables = table_numbers(rows, offsets, len(read.tables))
                collisions, quotients, remainders = factors.index_select(1, tables)
                ids = rows - starts.index_select(0, tables)
                parts = [ids // collisions + quotients, ids % collisions + remainders]
            if read.pools_late(batch):
                late.append(Bags(torch.arange(rows.shape[0], device=device), offsets, weights))
                offsets = None
            segments[read.matrix] += [Bags(part, offsets) for part in parts]
        bags = (*(_joined(own, device) for own in segments), *late)
        return replace(batch, ids=batch.ids.new_empty(0), id_weights=None, bags=bags)

    def _locate_for(self, batch: Batch) -> Callable[[Tensor, Tensor | None, Tensor], Tensor]:
        if torch.compiler.is_exporting():
            return exportable_locate
        if self.kernels == "triton" and batch.offsets is not None:
            # A GPU's ragged batches are split on the host, where Triton's kernels do not run.
            return kernels_for("auto", batch.ids.device.type).locate
        return self.kernel_set(batch.ids).locate

    def _select(self, batch: Batch, constants: Sequence[_Constants]) -> Iterator[Bags]:
        """Each read's part of the batch."""
        count, ids, offsets = len(self.shape.tables), batch.ids, batch.offsets
        if offsets is not None and len(self._reads[0].tables) < count:
            tables, lengths = table_numbers(ids, offsets, count), offsets.diff()
        for read, (own, _, _) in zip(self._reads, constants, strict=True):
            weights = batch.id_weights if read.weighted else None
            if read.sequence is not None:  # Padding reads the row for missing ids.
                yield Bags(batch.sequences[read.sequence].clamp(min=0))
            elif len(read.tables) == count:
                yield Bags(ids, offsets, weights if weights is None else weights.flatten())
            elif offsets is None:
                weights = weights if weights is None else _columns(weights, count, own)
                yield Bags(_columns(ids, count, own), None, weights)
            else:
                is_own = own.new_zeros(count).index_fill(0, own, 1)
                kept = is_own[tables].nonzero()[:, 0]
                ends = _columns(lengths, count, own).cumsum(0)
                weights = weights if weights is None else weights[kept]
                yield Bags(ids[kept], functional.pad(ends, (1, 0)), weights)

    def combine(self, batch: Batch, sums: Sequence[Tensor]) -> tuple[Tensor, dict[str, History]]:
        """The summed bags [samples, tables, dim] and the sequences, from each matrix's sums."""
        samples, late = batch.dense.shape[0], iter(batch.bags[self._matrices :])
        pools = [next(late) if read.pools_late(batch) else None for read in self._reads]
        sizes: list[list[int]] = [[] for _ in sums]
        for read, pool in zip(self._reads, pools, strict=True):
            size = samples * len(read.tables) if pool is None else pool.ids.shape[0]
            size = size if read.sequence is None else batch.sequences[read.sequence].numel()
            sizes[read.matrix] += [size] * (1 + read.factored)
        segments = [iter(split_rows(s, own)) for s, own in zip(sums, sizes, strict=True)]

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


def _trimmed(batch: Batch) -> Batch:
    batch = batch.trimmed()
    offsets = batch.offsets
    if offsets is not None and (offsets[-1] != len(batch.ids) or (offsets.diff() < 0).any()):
        raise IndexError("offsets must rise, and stay within the ids")
    return batch


def _columns(by_bag: Tensor, tables: int, chosen: Tensor) -> Tensor:
    return by_bag.view(-1, tables).index_select(1, chosen).flatten()


def _joined(segments: Sequence[Bags], device: torch.device) -> Bags:
    """One matrix's bags, from its reads'."""
    if not segments:
        return Bags(torch.empty(0, dtype=torch.int64, device=device))
    rows = torch.cat([segment.ids for segment in segments])
    if all(segment.offsets is None for segment in segments):
        return Bags(rows)
    lengths = [torch.ones_like(s.ids) if s.offsets is None else s.offsets.diff() for s in segments]
    return Bags(rows, torch.cat([rows.new_zeros(1), *lengths]).cumsum(0))
