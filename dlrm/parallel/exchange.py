"""How replicated tables get their gradients: an all-reduce over the touched rows."""

from collections.abc import Callable

import torch
from torch import Tensor

from dlrm.batch import Batch
from dlrm.kernels import Kernels, RowGradient, RowGroups
from dlrm.model import Embeddings
from dlrm.parallel import routing
from dlrm.parallel.routing import Route, Routed
from dlrm.parallel.streams import beside
from dlrm.parallel.values import WholeValue
from dlrm.parallel.world import World


class ReplicatedExchange:
    """Every device holds every row of the model's matrix of that `number`.

    The devices tell each other their distinct rows ahead of the step. Each then sums its own
    samples' gradients by the union of those rows, and only that buffer is all-reduced.
    """

    def __init__(self, number: int, tables: Embeddings, world: World, kernels: Kernels) -> None:
        self.number, self.tables, self.world, self.kernels = number, tables, world, kernels
        self.local_rows = len(tables.weight)

    def values(self, storage: Tensor) -> dict[str, WholeValue]:
        """Each table's part of `storage`, which is the weights or their optimizer state."""
        return {name: WholeValue(storage[span]) for name, span in self.tables.spans.items()}

    def route(self, routed: Routed, training: bool) -> Route:
        """Adds a plan: this device's bags, grouped by all the rows that any device touches."""
        world, kernels = self.world, self.kernels
        if self.tables.frozen or not (training and world.connected):
            return routed.planned(None)
        ids, offsets, _ = routed.batch.bags_of(self.number)
        rows = kernels.locate(ids, offsets, self.tables.starts)
        mine = kernels.group(rows, offsets, self.local_rows)
        routed, counts = yield from routing.announce(world, routed, mine.count)

        mine = routing.trimmed(mine, counts[world.rank])
        union = kernels.group(world.all_gather_rows(mine.rows, counts), None, self.local_rows)
        touched = world.read_async(union.count)
        yield

        union, first = routing.trimmed(union, touched()), sum(counts[: world.rank])
        places = routing.group_numbers(union)[first : first + len(mine.rows)]
        starts = routing.spread(mine.starts, places, len(union.rows))
        return routed.planned(routing.with_starts(mine, union.rows, starts))

    def fetch(self, plan: RowGroups | None) -> None:
        """Every row is here already."""

    def source(self) -> Tensor:
        """The matrix that `lookup` reads."""
        return self.tables.weight

    def lookup(
        self, batch: Batch, dtype: torch.dtype, training: bool
    ) -> tuple[Tensor, Callable[[], RowGroups] | None]:
        """The summed bags. A lone device has no plan, and groups its bags during the step."""
        kernels, (ids, offsets, _), groups = self.kernels, batch.bags_of(self.number), None
        rows = kernels.locate(ids, offsets, self.tables.starts)
        if training and not (self.world.connected or self.tables.frozen):
            groups = beside(lambda: kernels.group(rows, offsets, self.local_rows), rows.device)
        return kernels.lookup(self.source(), None, rows, offsets, dtype), groups

    def backward(self, plan: RowGroups, bag_gradients: Tensor) -> list[RowGradient]:
        """The gradient of the touched rows, summed over all devices."""
        sums = self.kernels.sum_rows(RowGradient(plan, bag_gradients))
        self.world.all_reduce(sums)
        return [routing.summed_gradient(plan.rows, sums)]
