"""The layer wrapper: one device's copy of the model, under that device's scope."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from dlrm.batch import Batch
from dlrm.kernels import kernels_for
from dlrm.kernels.allocation import zeros
from dlrm.model import Model
from dlrm.parallel.bucket import FlatParameters
from dlrm.parallel.exchange import ReplicatedExchange
from dlrm.parallel.graphs import T, replayed
from dlrm.parallel.prefetch import prefetch
from dlrm.parallel.routing import Route, Routed, Vote, pipelined
from dlrm.parallel.sharding import ShardedExchange
from dlrm.parallel.values import WholeValue
from dlrm.parallel.world import World


class Replica:
    """Places a model on this process's device: its network as it is, and its tables at zero.

    `layers` has each layer under a scoped name such as `gpu_0/bottom/fc1`.
    """

    def __init__(self, model: Model, world: World, sharded: bool = False) -> None:
        self.model, self.world = model, world
        self.kernels = kernels = kernels_for(model.config.kernels, world.device.type)
        self.exchanges: list[ReplicatedExchange | ShardedExchange] = []
        """One for each of the model's matrices."""
        for number, tables in enumerate(model.matrices):
            if sharded and world.size > 1:
                above_rows = model.config.tables.shard_above_rows
                self.exchanges.append(ShardedExchange(number, tables, world, kernels, above_rows))
            else:
                self.exchanges.append(ReplicatedExchange(number, tables, world, kernels))
            shape = self.exchanges[-1].local_rows, tables.dim
            tables.set_weight(zeros(shape, tables.weight.dtype, world.device), requires_grad=False)
        model.to(world.device)
        self.flat = FlatParameters(model, world.device)
        self.layers = {world.scope() + name: layer for name, layer in model.named_layers().items()}
        saved = model.network.state_dict()
        self._buffer_names = [name for name, _ in model.network.named_buffers() if name in saved]
        batch_norm = nn.modules.batchnorm._BatchNorm
        self._batch_norms = [layer for layer in model.modules() if isinstance(layer, batch_norm)]
        self._mode: tuple[bool, bool] | None = None
        self._replays: dict[Callable[[Batch], Any], Callable[[Batch], Any]] = {}
        self._replayed_sources: list[int] = []
        self._pool: Any = None

    def routed(self, shares: Iterable[Batch], training: bool, vote: Vote = int) -> Iterator[Routed]:
        """This device's shares of some batches, sent to it and routed ahead of need. A collective.

        `vote` is asked as each batch sets out, and the ranks' highest answer comes with the batch.
        """

        def route(shares: Iterable[Batch]) -> Iterator[Routed]:
            return pipelined(self._route(share, training, vote()) for share in shares)

        # Splitting ragged ids means counting them, for which a GPU would be waited for.
        return prefetch(map(self.model.split_if_ragged, shares), self.world.device, route)

    def route_now(self, batch: Batch, training: bool) -> Routed:
        """This device's share of one global batch that is on it. This waits for the device."""
        return next(pipelined([self._route(self.world.share_of(batch), training, 0)]))

    def _route(self, share: Batch, training: bool, vote: int) -> Route:
        split = self.model.split if self.world.connected else self.model.split_if_ragged
        routed = Routed(split(share), vote=vote)
        for exchange in self.exchanges:
            routed = yield from exchange.route(routed, training)
        return routed

    def fetch_rows(self, routed: Routed) -> None:
        """Gets the rows that a routed share reads. A collective."""
        for exchange, plan in zip(self.exchanges, routed.plans, strict=True):
            exchange.fetch(plan)

    def replay(self, function: Callable[[Batch], T], batch: Batch) -> T:
        """`function(batch)`, from a capture if the model allows. Valid until the next replay."""
        if not (self.model.replayable and self.model.can_replay(batch)):
            return function(batch)
        sources = [exchange.source().data_ptr() for exchange in self.exchanges]
        if self._replayed_sources != sources:
            self.forget_replays()
            self._replayed_sources = sources
        if function not in self._replays:
            if self.world.device.type == "cuda":  # Training and validation take turns in one pool.
                self._pool = self._pool or torch.cuda.graph_pool_handle()
            kernels = self.model.config.kernels
            self._replays[function] = replayed(function, self.world, kernels, self._pool)
        return self._replays[function](batch)

    def forget_replays(self) -> None:
        self._replays, self._pool = {}, None

    def set_mode(self, training: bool, samples: int) -> None:
        """Calls `train` or `eval`. One sample has no variance, so BatchNorm stays in `eval`."""
        if self._mode != (mode := (training, samples == 1)):
            self._mode = mode
            self.model.train(training)
            for layer in self._batch_norms if samples == 1 else ():
                layer.eval()

    def sync_buffers(self, samples: int) -> None:
        """Gives all devices the same buffers, after a step on a global batch of `samples`.

        Floats become their mean over the samples. Counters and flags are taken from the last
        device, whose share is never empty.
        """
        if not (self.world.connected and self._buffer_names):
            return
        buffers = [self.model.network.get_buffer(name).detach() for name in self._buffer_names]
        share = self.world.local_slice(samples)
        fraction = (share.stop - share.start) / samples
        is_last = self.world.rank == self.world.size - 1
        # In float64, the mean of equal values rounds back to exactly that value.
        for dtype, weight in (torch.float64, fraction), (torch.int64, int(is_last)):
            if group := [b for b in buffers if b.is_floating_point() == dtype.is_floating_point]:
                flat = torch.cat([buffer.flatten().to(dtype) for buffer in group])
                self.world.all_reduce(flat.mul_(weight) if weight else flat.zero_())
                for buffer, part in zip(group, flat.split([b.numel() for b in group]), strict=True):
                    buffer.copy_(part.view(buffer.shape))

    def table_values(self, storages: Iterable[Tensor | None]) -> dict[str, WholeValue]:
        """Each table's part of the matrices' weights or state, under its name in a checkpoint."""
        return {
            f"tables/{name}": value
            for exchange, storage in zip(self.exchanges, storages, strict=True)
            if storage is not None
            for name, value in exchange.values(storage).items()
        }

    def weights(self, dense: Tensor | None = None) -> dict[str, WholeValue]:
        """The tables and the dense state, with `dense` in the trained parameters' place."""
        views = self.flat.views(self.flat.weights if dense is None else dense)
        trained = dict(zip(map(id, self.flat.parameters), views, strict=True))
        return self.table_values(matrix.weight.detach() for matrix in self.model.matrices) | {
            name: WholeValue(trained.get(id(value), value.detach()), id(value) in trained)
            for name, value in self.model.network_state().items()
        }

    def initialize_tables(self) -> None:
        weights = self.weights()
        for name, start, block in self.model.initial_rows():
            weights[name].write(start, block)

    def score(self, batch: Batch) -> Tensor:
        """The logits of this device's share of one global batch that is on the device."""
        return self.score_routed(self.route_now(batch, training=False)).clone()

    @torch.no_grad()
    def score_routed(self, routed: Routed) -> Tensor:
        self.fetch_rows(routed)
        return self.replay(self.logits, routed.batch)

    def logits(self, batch: Batch) -> Tensor:
        """Of a routed share whose rows are fetched."""
        self.set_mode(False, len(batch))
        batch, dtype = self.model.split(batch), self.model.compute_dtype
        sums = [exchange.lookup(batch, dtype, training=False)[0] for exchange in self.exchanges]
        return self.model.logits(batch, sums)

    def fetch(self, name: str) -> dict[str, Tensor]:
        """A weight, such as `top/fc1/bias`, as each device has it, by scoped name. A collective."""
        value = self.weights()[name]
        copies = self.world.all_gather_rows(value.read(0, len(value))[None]).to("cpu", copy=True)
        return {self.world.scope(rank) + name: copy for rank, copy in enumerate(copies)}
