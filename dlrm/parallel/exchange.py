"""How replicated tables get their gradients: an all-reduce over the touched rows."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from dlrm.batch import Batch
from dlrm.kernels import Kernels, RowGradient, RowGroups
from dlrm.model import Embeddings
from dlrm.parallel.values import WholeValue
from dlrm.parallel.world import World


class ReplicatedPlan(NamedTuple):
    """What the backward pass needs to know of a lookup."""

    groups: RowGroups
    """Of the global batch."""
    first_bag: int
    """Where this device's bags start in it."""
    touched_rows: Callable[[], int]


class ReplicatedExchange:
    """Every device holds every row.

    All devices see the global batch's ids, so they agree on its distinct rows without a message.
    Each sums its own samples' gradients by those rows, and only that buffer is all-reduced.
    """

    capturable = True
    """Whether no shape in a step depends on the ids."""

    def __init__(self, tables: Embeddings, world: World, kernels: Kernels) -> None:
        self.tables, self.world, self.kernels = tables, world, kernels
        self.local_rows = len(tables.weight)
        self._to_host = _HostCount(world)

    def values(self, storage: Tensor) -> dict[str, WholeValue]:
        """Each table's part of `storage`, which is the weights or their optimizer state."""
        return {name: WholeValue(storage[span]) for name, span in self.tables.spans.items()}

    def lookup(
        self, batch: Batch, share: slice, dtype: torch.dtype, training: bool
    ) -> tuple[Tensor, ReplicatedPlan | None]:
        """The summed bags of this device's share of a global batch, and in training their plan."""
        tables, weight = len(self.tables.shapes), self.tables.weight
        first, last = share.start * tables, share.stop * tables
        rows = self.kernels.locate(batch.ids, batch.offsets, self.tables.starts)
        plan = None
        if training:
            groups = self.kernels.group(rows, batch.offsets, self.local_rows)
            plan = ReplicatedPlan(groups, first, self._to_host.copy_async(groups.count))
        if batch.offsets is None:
            return self.kernels.lookup(weight, None, rows[first:last], None, dtype), plan
        return self.kernels.lookup(weight, None, rows, batch.offsets[first : last + 1], dtype), plan

    def backward(self, plan: ReplicatedPlan, bag_gradients: Tensor) -> list[RowGradient]:
        """The gradient of the rows that `plan` looked up, summed over all devices."""
        gradient = RowGradient(plan.groups, bag_gradients, plan.first_bag)
        if not self.world.connected:
            return [gradient]
        sums = self.kernels.sum_rows(gradient)
        self.world.all_reduce(sums, plan.touched_rows)
        return [summed_gradient(plan.groups.rows, plan.groups.count, sums)]


def summed_gradient(rows: Tensor, count: Tensor, sums: Tensor) -> RowGradient:
    """The gradient that gives each of the first `count` rows its line of `sums`."""
    each = torch.arange(len(rows) + 1, dtype=torch.int32, device=rows.device)
    return RowGradient(RowGroups(rows, each, each[:-1], count), sums)


class _HostCount:
    """Brings a count to the host early, while the GPU has the forward and backward pass to do."""

    def __init__(self, world: World) -> None:
        self._world = world
        on_gpu = world.device.type == "cuda"
        self._count = torch.zeros((), dtype=torch.int64, pin_memory=on_gpu)
        self._arrived = torch.cuda.Event() if on_gpu else None

    def copy_async(self, count: Tensor) -> Callable[[], int]:
        """Starts the copy, and returns what waits for it. A lone device needs neither."""

        def copy() -> None:
            self._count.copy_(count, non_blocking=True)
            if self._arrived is not None:
                self._arrived.record()

        if self._world.connected:
            self._world.outside_graph(copy)
        return self._wait

    def _wait(self) -> int:
        if self._arrived is not None:
            self._arrived.synchronize()
        return int(self._count)
