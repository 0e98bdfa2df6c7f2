"""How sharded tables are read and get their gradients: all-to-all with the rows' owners."""

import itertools
from typing import NamedTuple

import torch
from torch import Tensor

from dlrm.batch import Batch
from dlrm.kernels import Kernels, RowGradient, RowGroups
from dlrm.kernels.allocation import zeros
from dlrm.model import Embeddings
from dlrm.parallel.exchange import summed_gradient
from dlrm.parallel.values import ShardedValue, WholeValue
from dlrm.parallel.world import World


class _Routes(NamedTuple):
    """Which rows went where in one fetch."""

    requested: list[int]
    """How many rows this device asked of each owner."""
    served: list[int]
    """How many rows each device asked of this one."""
    served_rows: Tensor
    small_rows: Tensor
    """The small tables' rows that this device read."""


class ShardedPlan(NamedTuple):
    """What the backward pass needs to know of a lookup."""

    routes: _Routes
    slot_groups: RowGroups
    small_touched: Tensor
    """The small tables' rows that the global batch touches."""


class ShardedExchange:
    """Large tables are dealt out by row, as `ShardedValue` says. Small ones stay on every device.

    Each step a device fetches its share's distinct rows into a working table, whose *slots* run by
    owner with the small tables' rows last. Their summed gradients go back the way they came.
    """

    capturable = False

    def __init__(self, tables: Embeddings, world: World, kernels: Kernels, above_rows: int) -> None:
        self.tables, self.world, self.kernels = tables, world, kernels
        self._holders = [world.size if table.rows > above_rows else 1 for table in tables.shapes]
        held = [-(-table.rows // n) for table, n in zip(tables.shapes, self._holders, strict=True)]
        self._starts = [0, *itertools.accumulate(held)]
        self.local_rows = self._starts[-1]
        self._memory = torch.empty(0, dtype=torch.uint8, device=world.device)
        self._all_rows = len(tables.weight)
        self._layout = torch.tensor([self._starts[:-1], self._holders], device=world.device).long()

    def values(self, storage: Tensor) -> dict[str, WholeValue]:
        """Each table's part of `storage`, which is the weights or their optimizer state."""
        parts = storage.tensor_split(self._starts[1:-1])
        return {
            table.name: ShardedValue(part, table.rows, self.world) if n > 1 else WholeValue(part)
            for table, part, n in zip(self.tables.shapes, parts, self._holders, strict=False)
        }

    def lookup(
        self, batch: Batch, share: slice, dtype: torch.dtype, training: bool
    ) -> tuple[Tensor, ShardedPlan | None]:
        """The summed bags of this device's share of a global batch, and in training their plan."""
        mine = batch[share].trimmed()
        ids, offsets = mine.ids, mine.offsets
        slots, wanted = self._assign_slots(self.kernels.locate(ids, offsets, self.tables.starts))
        working, routes = self._fetch(wanted)
        plan = None
        if training:
            groups = _trimmed(self.kernels.group(slots, offsets, len(working)))
            touched = self._small_rows_of(batch) if 1 in self._holders else routes.small_rows
            plan = ShardedPlan(routes, groups, touched)
        return self.kernels.lookup(working, None, slots, offsets, dtype), plan

    def backward(self, plan: ShardedPlan, bag_gradients: Tensor) -> list[RowGradient]:
        """The gradient of the rows held here, summed over all devices."""
        routes = plan.routes
        sums = self.kernels.sum_rows(RowGradient(plan.slot_groups, bag_gradients))
        fetched = sum(routes.requested)
        returned = self._buffer(len(routes.served_rows), sums.dtype)
        self.world.all_to_all(sums[:fetched], routes.requested, returned, routes.served)
        groups = _trimmed(self.kernels.group(routes.served_rows, None, self._all_rows))
        gradients = [RowGradient(groups, returned)]

        if len(touched := plan.small_touched):
            small_sums = sums.new_zeros(len(touched), self.tables.dim)
            small_sums[torch.searchsorted(touched, routes.small_rows)] = sums[fetched:]
            self.world.all_reduce(small_sums)
            gradients.append(summed_gradient(touched, touched.new_tensor(len(touched)), small_sums))
        return [self._localized(gradient) for gradient in gradients]

    def _assign_slots(self, rows: Tensor) -> tuple[Tensor, list[Tensor]]:
        """Each id's slot, and the distinct rows wanted of each owner, then of small tables."""
        groups = _trimmed(self.kernels.group(rows, None, self._all_rows))
        owners = self._owners(groups.rows)
        order = self.kernels.group(owners, None, self.world.size + 1).bags.long()
        slot_of_group = _scattered(torch.arange(len(order), device=order.device), order)
        group_of_id = torch.repeat_interleave(groups.starts.diff(), output_size=len(rows))
        slots = _scattered(slot_of_group.index_select(0, group_of_id), groups.bags.long())
        counts = owners.bincount(minlength=self.world.size + 1).tolist()
        return slots, list(groups.rows.index_select(0, order).split(counts))

    def _fetch(self, wanted: list[Tensor]) -> tuple[Tensor, _Routes]:
        """The working table. Meanwhile this device serves the rows that it owns."""
        world = self.world
        *requests, small_rows = wanted
        requested = [len(request) for request in requests]
        counts, one_each = torch.tensor(requested, device=world.device), [1] * world.size
        counts_here = torch.empty_like(counts)
        world.all_to_all(counts, one_each, counts_here, one_each)
        served = counts_here.tolist()
        served_rows = counts.new_empty(sum(served))
        world.all_to_all(torch.cat(requests), requested, served_rows, served)

        fetched = sum(requested)
        working = self._buffer(sum(map(len, wanted)), self.tables.weight.dtype)
        world.all_to_all(self._read(served_rows), served, working[:fetched], requested)
        working[fetched:] = self._read(small_rows)
        return working, _Routes(requested, served, served_rows, small_rows)

    def _small_rows_of(self, batch: Batch) -> Tensor:
        """The small tables' rows that the global batch touches. All devices get the same answer."""
        rows = self.kernels.locate(batch.ids, batch.offsets, self.tables.starts)
        touched = _trimmed(self.kernels.group(rows, batch.offsets, self._all_rows)).rows
        return touched[self._owners(touched) == self.world.size]

    def _buffer(self, rows: int, dtype: torch.dtype) -> Tensor:
        """Room for the working table, and later for the gradients: fresh pages would be slow."""
        size = rows * self.tables.dim * dtype.itemsize
        if size > len(self._memory):
            self._memory = zeros((size + size // 8,), torch.uint8, self.world.device)
        return self._memory[:size].view(dtype).view(rows, self.tables.dim)

    def _read(self, rows: Tensor) -> Tensor:
        weight = self.tables.weight
        return self.kernels.lookup(weight, None, self._local(rows), None, weight.dtype)

    def _localized(self, gradient: RowGradient) -> RowGradient:
        rows = gradient.groups.rows
        groups = gradient.groups._replace(rows=self._local(rows))
        return gradient._replace(groups=groups, rounding_rows=rows)

    def _split(self, rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Each row's id, where its table starts on a device, and how many devices share it."""
        tables = torch.searchsorted(self.tables.starts[1:], rows, right=True)
        local_starts, holders = (values.index_select(0, tables) for values in self._layout)
        return rows - self.tables.starts.index_select(0, tables), local_starts, holders

    def _owners(self, rows: Tensor) -> Tensor:
        """The rank that holds each row, or the world's size where all of them do."""
        ids, _, holders = self._split(rows)
        return torch.where(holders > 1, ids % holders, self.world.size)

    def _local(self, rows: Tensor) -> Tensor:
        """Where its owner keeps each row."""
        ids, local_starts, holders = self._split(rows)
        return local_starts + ids // holders


def _trimmed(groups: RowGroups) -> RowGroups:
    count = int(groups.count)
    return groups._replace(rows=groups.rows[:count], starts=groups.starts[: count + 1])


def _scattered(values: Tensor, places: Tensor) -> Tensor:
    return torch.empty_like(values).scatter_(0, places, values)
