"""How replicated tables get their gradients: an all-reduce over the touched rows."""

import torch
from torch import Tensor

from dlrm.batch import Batch
from dlrm.kernels import Kernels, RowGradient, RowGroups
from dlrm.model import Tables
from dlrm.parallel.values import WholeValue
from dlrm.parallel.world import World


class ReplicatedExchange:
    """Every device holds every row.

    All devices see the global batch's ids, so they agree on its distinct rows without a message.
    Each sums its own samples' gradients by those rows, and only that buffer is all-reduced.
    """

    capturable = True
    """Whether no shape in a step depends on the ids."""

    def __init__(self, tables: Tables, world: World, kernels: Kernels) -> None:
        self.tables, self.world, self.kernels = tables, world, kernels
        self.local_rows = len(tables.weight)
        self._touched = _HostCount(world)

    def values(self, storage: Tensor) -> dict[str, WholeValue]:
        """Each table's part of `storage`, which is the weights or their optimizer state."""
        return {name: WholeValue(storage[span]) for name, span in self.tables.spans.items()}

    def lookup(self, batch: Batch, share: slice, dtype: torch.dtype, training: bool) -> Tensor:
        """The summed bags of this device's share of a global batch."""
        tables = len(self.tables.shapes)
        first, last = share.start * tables, share.stop * tables
        rows = self.kernels.locate(batch.ids, batch.offsets, self.tables.starts)
        if training:
            self._groups = self.kernels.group(rows, batch.offsets, self.local_rows)
            self._first_bag = first
            if self.world.connected:
                self._touched.send(self._groups.count)
        if batch.offsets is None:
            return self.kernels.lookup(self.tables.weight, None, rows[first:last], None, dtype)
        offsets = batch.offsets[first : last + 1]
        return self.kernels.lookup(self.tables.weight, None, rows, offsets, dtype)

    def reduce(self, bag_gradients: Tensor) -> list[RowGradient]:
        """The last lookup's gradient over all devices. It is ready after `world.finish_sums`."""
        gradient = RowGradient(self._groups, bag_gradients, self._first_bag)
        if not self.world.connected:
            return [gradient]
        sums = self.kernels.sum_rows(gradient)
        self.world.start_sum(sums, self._touched.receive)
        return [summed_gradient(self._groups.rows, self._groups.count, sums)]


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

    def send(self, count: Tensor) -> None:
        def copy() -> None:
            self._count.copy_(count, non_blocking=True)
            if self._arrived is not None:
                self._arrived.record()

        self._world.outside_graph(copy)

    def receive(self) -> int:
        if self._arrived is not None:
            self._arrived.synchronize()
        return int(self._count)
