"""How sharded tables are read and get their gradients: all-to-all with the rows' owners."""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from dlrm.batch import Bags, Batch
from dlrm.kernels import Kernels, RowGradient, RowGroups
from dlrm.kernels.allocation import zeros
from dlrm.model import Embeddings
from dlrm.parallel import routing
from dlrm.parallel.routing import Route, Routed
from dlrm.parallel.values import ShardedValue, WholeValue
from dlrm.parallel.world import Action, World

ROOM_TO_GROW = 1.25
"""The working table's size, over what the batch that outgrew the last one needed."""


class _Returns(NamedTuple):
    """How a batch's gradients go back."""

    mine: RowGroups
    """This device's bags, by each fetched row and then by each of `small_touched`."""
    served: RowGroups
    """The gradients that come in, by row."""
    small_touched: Tensor
    """The small tables' rows that any device touches."""


class ShardedPlan(NamedTuple):
    """Which rows go where for one batch. Each is numbered as its owner keeps it."""

    requested: list[int]
    """How many rows this device asks of each owner."""
    served: list[int]
    """How many rows each device asks of this one."""
    served_rows: Tensor
    small_rows: Tensor
    """The small tables' rows that this device reads."""
    returns: _Returns | None = None


class ShardedExchange:
    """Large tables are dealt out by row, as `ShardedValue` says. Small ones stay on every device.

    Each step a device fetches its share's distinct rows into a working table, whose *slots* run by
    owner with the small tables' rows last. Their summed gradients go back the way they came.
    """

    def __init__(
        self, number: int, tables: Embeddings, world: World, kernels: Kernels, above_rows: int
    ) -> None:
        self.number, self.tables, self.world, self.kernels = number, tables, world, kernels
        shapes, device = tables.shapes, world.device
        holders = [world.size if table.rows > above_rows else 1 for table in shapes]
        # The small tables come first in a device's matrix.
        order = sorted(range(len(shapes)), key=holders.__getitem__)
        self._spans, self.local_rows = [slice(0, 0)] * len(shapes), 0
        for n in order:
            held = -(-shapes[n].rows // holders[n])
            self._spans[n] = slice(self.local_rows, self.local_rows + held)
            self.local_rows += held
        self._holders = holders
        self._small_size = sum(t.rows for t, n in zip(shapes, holders, strict=True) if n == 1)
        self._memory = torch.empty(0, dtype=torch.uint8, device=device)

        # A row's key is `owner * local_rows + local row`. Small tables count as one more owner.
        self._owner_keys = torch.arange(world.size + 2, device=device) * self.local_rows
        first_keys = [
            span.start + (n == 1) * world.size * self.local_rows
            for span, n in zip(self._spans, holders, strict=True)
        ]
        starts = [span.start for span in tables.spans.values()]
        self._table_starts = torch.tensor(starts, device=device).long()
        self._by_table = torch.tensor([first_keys, holders], device=device).long()
        by_place = [
            [self._spans[n].start for n in order],
            [tables.spans[shapes[n].name].start + world.rank * (holders[n] > 1) for n in order],
            [holders[n] for n in order],
        ]
        self._by_place = torch.tensor(by_place, device=device).long()

    def values(self, storage: Tensor) -> dict[str, WholeValue]:
        """Each table's part of `storage`, which is the weights or their optimizer state."""
        parts = (storage[span] for span in self._spans)
        return {
            table.name: ShardedValue(part, table.rows, self.world) if n > 1 else WholeValue(part)
            for table, part, n in zip(self.tables.shapes, parts, self._holders, strict=True)
        }

    def route(self, routed: Routed, training: bool) -> Route:
        """Adds a plan, and puts slots in the ids' place."""
        world, kernels, local_rows = self.world, self.kernels, self.local_rows
        bags, weights = routed.batch.bags_of(self.number), routed.batch.weights
        keys, bag_of_id = self._keys(bags)
        returns_gradients = training and not self.tables.frozen
        key_limit = (world.size + 1) * local_rows
        groups = kernels.group(keys, None, key_limit)
        is_real = torch.arange(len(groups.rows), device=keys.device) < groups.count
        distinct = groups.rows.where(is_real, key_limit)
        counts = torch.searchsorted(distinct, self._owner_keys).diff()
        read_counts = world.read_async(counts)
        if returns_gradients:
            flags, wait = self._flag_small_rows(distinct)
        routed, served = yield from routing.announce(world, routed, counts[:-1])

        *requested, small = read_counts()
        fetched = sum(requested)
        groups = routing.trimmed(groups, fetched + small)
        rows = groups.rows % max(local_rows, 1)
        served_rows = rows.new_empty(sum(served))
        arrived = world.all_to_all_async(rows[:fetched], requested, served_rows, served)
        plan = ShardedPlan(requested, served, served_rows, rows[fetched:])
        slots = routing.group_numbers(groups).view(bags.ids.shape)
        if returns_gradients:
            wait()
            ranks = flags.cumsum(0)
            read_touched = world.read_async(ranks[-1:].sum())
        yield

        arrived()
        if returns_gradients:
            touched = flags.nonzero_static(size=read_touched())[:, 0]
            places = ranks.index_select(0, plan.small_rows) - 1
            small_starts = routing.spread(groups.starts[fetched:], places, len(touched))
            starts = torch.cat([groups.starts[:fetched], small_starts])
            if bag_of_id is not None:
                groups = groups._replace(bags=bag_of_id.index_select(0, groups.bags))
            mine = routing.with_starts(groups, torch.cat([rows[:fetched], touched]), starts)
            returns = _Returns(mine, kernels.group(served_rows, None, local_rows), touched)
            plan = plan._replace(returns=returns)
        batch = routed.batch.with_ids(self.number, slots)
        # A loss takes weights as parts of the batch's, metrics whole.
        batch = batch if training else replace(batch, weights=weights)
        return routed._replace(batch=batch).planned(plan)

    def _keys(self, bags: Bags) -> tuple[Tensor, Tensor | None]:
        """Each id's key, and with ragged bags its bag."""
        (ids, offsets, _), (first_keys, holders), bag_of_id = bags, self._by_table, None
        self.kernels.locate(ids, offsets, self.tables.starts)  # Refuses ids out of range.
        if offsets is not None:
            bag_of_id = torch.repeat_interleave(offsets.diff(), output_size=len(ids)).int()
        if self.tables.by_row:
            tables = torch.searchsorted(self._table_starts[1:], ids, right=True)
            ids = ids - self._table_starts.index_select(0, tables)
            first_keys, holders = self._by_table.index_select(1, tables)
        elif bag_of_id is not None:
            first_keys, holders = self._by_table.index_select(1, bag_of_id % max(len(holders), 1))
        local = ids.div(holders.to(ids.dtype), rounding_mode="trunc").long()
        owners = torch.addcmul(ids.long(), local, holders, value=-1)
        return local.add_(first_keys).add_(owners, alpha=self.local_rows).flatten(), bag_of_id

    def _flag_small_rows(self, keys: Tensor) -> tuple[Tensor, Action]:
        """Starts to find the small tables' rows that any device touches, at a fixed cost."""
        size = self._small_size
        rows = (keys - self.world.size * self.local_rows).clamp_(-1, size).add_(1)
        flags = keys.new_zeros(size + 2, dtype=torch.uint8).index_fill_(0, rows, 1)[1:-1].clone()
        return flags, self.world.all_reduce_async(flags, torch.maximum)

    def fetch(self, plan: ShardedPlan) -> None:
        """Fills the working table. Meanwhile this device serves the rows that it owns."""
        weight, fetched = self.tables.weight, sum(plan.requested)
        slots, returned = fetched + len(plan.small_rows), sum(plan.served) * bool(plan.returns)
        size = self.tables.dim * max(slots * weight.itemsize, returned * torch.float32.itemsize, 1)
        if size > len(self._memory):
            self._memory = zeros((int(size * ROOM_TO_GROW),), torch.uint8, self.world.device)
        working, served = self.source(), self._read(plan.served_rows)
        arrived = self.world.all_to_all_async(
            served, plan.served, working[:fetched], plan.requested
        )
        working[fetched:slots] = self._read(plan.small_rows)
        arrived()

    def source(self) -> Tensor:
        """The matrix that `lookup` reads. It moves when a batch outgrows it."""
        return self._matrix(self.tables.weight.dtype)

    def lookup(self, batch: Batch, dtype: torch.dtype, training: bool) -> tuple[Tensor, None]:
        """The summed bags of a routed batch whose rows are fetched."""
        slots, offsets, _ = batch.bags_of(self.number)
        return self.kernels.lookup(self.source(), None, slots.flatten(), offsets, dtype), None

    def backward(self, plan: ShardedPlan, bag_gradients: Tensor) -> list[RowGradient]:
        """The gradient of the rows held here, summed over all devices."""
        assert plan.returns
        (mine, served, touched), fetched = plan.returns, sum(plan.requested)
        sums = self.kernels.sum_rows(RowGradient(mine, bag_gradients))
        returned = self._matrix(sums.dtype)[: len(plan.served_rows)]
        arrived = self.world.all_to_all_async(sums[:fetched], plan.requested, returned, plan.served)
        self.world.all_reduce(sums[fetched:])
        arrived()
        gradients = [
            RowGradient(served, returned),
            routing.summed_gradient(touched, sums[fetched:]),
        ]
        if self.tables.weight.dtype == torch.float32:
            return gradients
        return [g._replace(rounding_rows=self._unsharded(g.groups.rows)) for g in gradients]

    def _matrix(self, dtype: torch.dtype) -> Tensor:
        """One memory holds the working table, and later the gradients: fresh pages are slow."""
        row_bytes = self.tables.dim * dtype.itemsize
        rows = len(self._memory) // row_bytes
        return self._memory[: rows * row_bytes].view(dtype).view(rows, self.tables.dim)

    def _read(self, rows: Tensor) -> Tensor:
        weight = self.tables.weight
        return self.kernels.lookup(weight, None, rows, None, weight.dtype)

    def _unsharded(self, rows: Tensor) -> Tensor:
        """What this device's rows are numbered where no table is sharded."""
        places = torch.searchsorted(self._by_place[0, 1:], rows, right=True)
        local_starts, starts, holders = self._by_place.index_select(1, places)
        return starts + (rows - local_starts) * holders
