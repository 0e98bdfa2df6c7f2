"""Named values that are read and written by rows, wherever those rows live."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from dlrm.parallel.world import World


class WholeValue:
    """A value that this device holds all of. A scalar counts as one row."""

    holders = 1

    def __init__(self, local: Tensor, trained: bool = True) -> None:
        self.local = local if local.dim() else local[None]
        self.trained = trained
        self.shape: tuple[int, ...] = tuple(local.shape)
        self.dtype = local.dtype

    def __len__(self) -> int:
        return self.shape[0] if self.shape else 1

    def read(self, start: int, stop: int) -> Tensor:
        return self.local[start:stop]

    def read_dealt(self, spans: Sequence[tuple[int, int]]) -> Tensor:
        return self.read(*spans[0])

    def write(self, start: int, block: Tensor) -> None:
        self.local[start : start + len(block)] = block

    def fill(self, rows: Tensor, value: Tensor | float) -> None:
        self.local[rows] = value

    def scatter(self, rows: Tensor, block: Tensor) -> None:
        """Gives each of `rows` its own row of `block`."""
        self.local[rows.to(self.local.device)] = block.to(self.local)


class ShardedValue(WholeValue):
    """A value whose row `r` is row `r // size` on rank `r % size`.

    Dealing rows out in turn spreads the popular ones, which a vocabulary puts first.
    """

    def __init__(self, local: Tensor, rows: int, world: World) -> None:
        super().__init__(local)
        self.shape, self.world = (rows, *local.shape[1:]), world
        self.holders = world.size

    def read(self, start: int, stop: int) -> Tensor:
        """A collective: each rank adds its own rows to a block of zeros."""
        block = self.local.new_zeros(stop - start, *self.shape[1:])
        mine, held = self._own(block, start)
        mine.copy_(held)
        # Summed as bytes, which keeps every bit: as floats, -0.0 + 0.0 would lose its sign.
        self.world.all_reduce(block.view(torch.uint8))
        return block

    def read_dealt(self, spans: Sequence[tuple[int, int]]) -> Tensor:
        """A collective: rank `r` gets the rows `spans[r]`, or none. The spans follow each other."""
        rank, size = self.world.rank, self.world.size
        last = spans[-1][1]
        spans = [*spans, *[(last, last)] * (size - len(spans))]
        start, stop = spans[rank]
        block = self.local.new_empty(stop - start, *self.shape[1:])
        parts = [block[(holder - start) % size :: size] for holder in range(size)]
        bounds = [len(range(rank, row, size)) for row in (spans[0][0], *(end for _, end in spans))]
        sizes = [end - first for first, end in itertools.pairwise(bounds)]
        received, counts = torch.empty_like(block), [len(part) for part in parts]
        self.world.all_to_all_async(self.local[bounds[0] : bounds[-1]], sizes, received, counts)()
        for part, rows in zip(parts, received.split(counts), strict=True):
            part.copy_(rows)
        return block

    def write(self, start: int, block: Tensor) -> None:
        mine, held = self._own(block, start)
        held.copy_(mine)

    def fill(self, rows: Tensor, value: Tensor | float) -> None:
        super().fill(rows[rows % self.world.size == self.world.rank] // self.world.size, value)

    def scatter(self, rows: Tensor, block: Tensor) -> None:
        is_mine = rows % self.world.size == self.world.rank
        super().scatter(rows[is_mine] // self.world.size, block[is_mine])

    def _own(self, block: Tensor, start: int) -> tuple[Tensor, Tensor]:
        """This rank's rows of a block, and where it keeps them."""
        skipped = (self.world.rank - start) % self.world.size
        mine = block[skipped :: self.world.size]
        first = (start + skipped) // self.world.size
        return mine, self.local[first : first + len(mine)]
