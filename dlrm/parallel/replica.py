"""The layer wrapper: one device's copy of the model, under that device's scope."""

import zlib
from collections.abc import Callable

import torch
from torch import Tensor, nn

from dlrm.batch import Batch
from dlrm.kernels import kernels_for
from dlrm.kernels.allocation import zeros
from dlrm.model import DLRM, Linear, Tables
from dlrm.parallel.exchange import ReplicatedExchange
from dlrm.parallel.graphs import T, replayed
from dlrm.parallel.sharding import ShardedExchange
from dlrm.parallel.values import WholeValue
from dlrm.parallel.world import World

_ALIGNMENT = 16
"""Each parameter starts on a cache line of the flat buffers."""


class Replica:
    """Places an unallocated model on this process's device, with all its weights at zero.

    Layers get scoped names such as `gpu_0/bottom/fc1`. All parameters but the tables become views
    of one flat vector, and their gradients views of another, which is all-reduced in one piece.
    """

    def __init__(self, model: DLRM, world: World, sharded: bool = False) -> None:
        self.model, self.world = model, world
        self.kernels = kernels_for(model.config.kernels, world.device.type)
        self.exchange: ReplicatedExchange | ShardedExchange
        if sharded and world.size > 1:
            above_rows = model.config.tables.shard_above_rows
            self.exchange = ShardedExchange(model.tables, world, self.kernels, above_rows)
        else:
            self.exchange = ReplicatedExchange(model.tables, world, self.kernels)

        self._spans: dict[str, tuple[slice, torch.Size]] = {}
        size = 0
        for name, parameter in model.dense_parameters().items():
            self._spans[name] = slice(size, size + parameter.numel()), parameter.shape
            size += parameter.numel() + -parameter.numel() % _ALIGNMENT
        self.dense = torch.zeros(size, device=world.device)
        self.message = torch.zeros(size + 1, device=world.device)
        """The dense gradient and then the loss, which travel together."""
        self.gradient, self.loss = self.message[:-1], self.message[-1]

        self.layers: dict[str, nn.Module] = {}
        self._accumulated: list[Tensor] = []
        for name, layer in model.named_layers().items():
            self.add(name, layer)

    def add(self, name: str, layer: nn.Module) -> None:
        """Gives a layer memory on this device, and registers it under this device's scope."""
        self.layers[self.world.scope() + name] = layer
        for key, buffer in layer.named_buffers(recurse=False):
            setattr(layer, key, buffer.to(self.world.device))
        if isinstance(layer, Tables):
            shape = self.exchange.local_rows, layer.dim
            weight = zeros(shape, layer.weight.dtype, self.world.device)
            layer.weight = nn.Parameter(weight, requires_grad=False)
            return
        for key, _ in list(layer.named_parameters(recurse=False)):
            parameter = nn.Parameter(self._view(self.dense, f"{name}/{key}"))
            parameter.grad = self._view(self.gradient, f"{name}/{key}")
            setattr(layer, key, parameter)
            if isinstance(layer, Linear):
                layer.overwrites_grad = True
            else:
                self._accumulated.append(parameter.grad)

    def replayed(self, function: Callable[[Batch], T]) -> Callable[[Batch], T]:
        """`function`, replayed from a capture where the exchange and the layers allow that."""
        if not self.exchange.capturable or self.model.has_added_layers():
            return function
        return replayed(function, self.world, self.model.config.kernels)

    def zero_gradients(self) -> None:
        """Clears the gradients that autograd adds to. A `Linear` overwrites its own."""
        for gradient in self._accumulated:
            gradient.zero_()

    def values(self, dense: Tensor, tables: Tensor) -> dict[str, WholeValue]:
        """Names the parts of a flat vector and a table matrix, as a checkpoint does: unscoped."""
        named = {f"tables/{name}": value for name, value in self.exchange.values(tables).items()}
        return named | self.dense_values(dense)

    def dense_values(self, dense: Tensor) -> dict[str, WholeValue]:
        return {name: WholeValue(self._view(dense, name)) for name in self._spans}

    def weights(self) -> dict[str, WholeValue]:
        return self.values(self.dense, self.model.tables.weight.detach())

    def initialize(self, click_rate: float = 0.5) -> None:
        """Draws the starting weights. An added layer draws its own, the same on every device."""
        weights = self.weights()
        for name, start, block in self.model.initial_values(click_rate):
            weights[name].write(start, block)
        for name, layer in self.model.named_layers().items():
            is_foreign = not isinstance(layer, Linear | Tables)
            if is_foreign and list(layer.parameters(recurse=False)):
                with torch.random.fork_rng([self.world.device] if self.dense.is_cuda else []):
                    torch.manual_seed(zlib.crc32(name.encode(), self.model.config.seed))
                    layer.reset_parameters()  # type: ignore[operator]

    @torch.no_grad()
    def score(self, batch: Batch, dtype: torch.dtype = torch.float32) -> Tensor:
        """The logits of this device's share of a global batch."""
        share = self.world.share(len(batch))
        bags = self.exchange.lookup(batch, share, dtype, training=False)
        return self.model.logits(batch[share], bags)

    def fetch(self, name: str) -> dict[str, Tensor]:
        """A weight, such as `top/fc1/bias`, as each device has it, by scoped name. A collective."""
        value = self.weights()[name]
        copies = self.world.gather(value.read(0, value.shape[0]).to("cpu", copy=True))
        return {self.world.scope(rank) + name: copy for rank, copy in enumerate(copies)}

    def _view(self, flat: Tensor, name: str) -> Tensor:
        span, shape = self._spans[name]
        return flat[span].view(shape)
