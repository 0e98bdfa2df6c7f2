"""Works out which rows a batch needs of whom, a few steps before the batch is used.

A collective's sizes must be known on the host. So a route is a generator that yields wherever it
has sent a count there, and goes on one step later, when the count has long arrived.
"""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from dlrm.batch import Batch
from dlrm.kernels import RowGradient, RowGroups
from dlrm.parallel.world import World

Vote = Callable[[], int]


class Routed(NamedTuple):
    """A device's share of a batch, ready for its exchanges."""

    batch: Batch
    plans: tuple[Any, ...] = ()
    """What each matrix's exchange needs to fetch the rows and to return their gradients."""
    vote: int = 0
    """The highest of the votes that the ranks sent along with their counts."""

    def tensors(self) -> list[Tensor | None]:
        planned = (leaf for leaf in tree_leaves(self.plans) if isinstance(leaf, Tensor))
        return [*self.batch.tensors(), *planned]

    def planned(self, plan: Any) -> "Routed":
        """With the next matrix's plan."""
        return self._replace(plans=(*self.plans, plan))


Route = Generator[None, None, Routed]


def pipelined(routes: Iterable[Route]) -> Iterator[Routed]:
    """The routes' results. For each one, every route that has begun advances by one stage."""
    waiting, begun = iter(routes), deque[Route]()
    while (new := next(waiting, None)) or begun:
        begun.extend([new] if new else [])
        finished = []
        for _ in range(len(begun)):
            route = begun.popleft()
            try:
                next(route)
                begun.append(route)
            except StopIteration as end:
                finished.append(end.value)
        yield from finished


def announce(
    world: World, routed: Routed, counts: Tensor
) -> Generator[None, None, tuple[Routed, list[int]]]:
    """Tells each rank `r` to expect `counts[r]` rows, and returns how many to expect of each.

    The votes and the samples' total weight travel along. The weights come back as parts of it.
    """
    batch, plans, vote = routed
    header = counts.new_zeros(world.size, 3, dtype=torch.float64)
    header[:, 0] = counts
    header[:, 1].fill_(vote)
    if batch.weights is not None:
        header[:, 2] = batch.weights.sum(dtype=torch.float64)
    heard = torch.empty_like(header)
    arrived = world.read_async(heard, world.all_to_all_async(header, None, heard, None))
    yield
    expected, votes, weights = zip(*arrived(), strict=True)
    if batch.weights is not None:
        batch = replace(batch, weights=batch.weights / max(sum(weights), 1e-30))
    return Routed(batch, plans, int(max(votes))), [int(count) for count in expected]


def trimmed(groups: RowGroups, count: int) -> RowGroups:
    return groups._replace(rows=groups.rows[:count], starts=groups.starts[: count + 1])


def group_numbers(groups: RowGroups) -> Tensor:
    """For trimmed groups of bags that hold one row each: every bag's group."""
    is_start = torch.zeros_like(groups.bags).index_fill_(0, groups.starts[1:-1].long(), 1)
    numbers = is_start.cumsum(0)
    return torch.empty_like(numbers).scatter_(0, groups.bags.long(), numbers)


def spread(starts: Tensor, places: Tensor, count: int) -> Tensor:
    """The `starts` of `count` groups: the given ones at ascending `places`, and empty ones."""
    sizes = starts.new_zeros(count + 1)
    sizes[:1] = starts[:1]
    sizes[1:].scatter_(0, places, starts.diff())
    return sizes.cumsum(0, dtype=torch.int32)


def with_starts(groups: RowGroups, rows: Tensor, starts: Tensor) -> RowGroups:
    return RowGroups(rows, starts, groups.bags, rows.new_full((), len(rows)))


def summed_gradient(rows: Tensor, sums: Tensor) -> RowGradient:
    """The gradient that gives each row its line of `sums`."""
    each = torch.arange(len(rows) + 1, dtype=torch.int32, device=rows.device)
    return RowGradient(RowGroups(rows, each, each[:-1], rows.new_full((), len(rows))), sums)
