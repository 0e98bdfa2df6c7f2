"""Measures what each layer of any network holds, by running it on a few samples."""

import functools
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from dlrm.batch import Batch, InputShape
from dlrm.config import Config, load_config
from dlrm.errors import DlrmError
from dlrm.memory.capacity import host_memory
from dlrm.memory.memory_report import format_bytes
from dlrm.model import Model, NetworkClass, float32_defaults


class TracedLayer(NamedTuple):
    name: str
    shape: tuple[int, ...]
    trained_bytes: int
    frozen_bytes: int
    buffer_bytes: int
    activation_bytes: int
    """For each sample, in fp32: the layer's outputs, and whatever else autograd keeps for it."""


class Tracer:
    """Traces one job's network, once for each `model.dim` that the search for a fit tries."""

    def __init__(self, network: NetworkClass = None) -> None:
        self._network = network
        self._by_dim: dict[int, list[TracedLayer]] = {}

    def __call__(self, shape: InputShape, config: Config) -> list[TracedLayer]:
        if config.model.dim not in self._by_dim:
            self._by_dim[config.model.dim] = _trace(shape, config, self._network)
        return self._by_dim[config.model.dim]


def _trace(shape: InputShape, config: Config, network: NetworkClass) -> list[TracedLayer]:
    """The network's layers that hold anything. What belongs to none is under `network`."""
    with _AllocationLimit(host_memory()[0] // 2):
        model = Model(shape, load_config(config, {"kernels": "reference"}), network)
    layers = {"network": model.network} | model.named_layers()
    del layers["tables"]
    # What does not grow with the samples cancels out.
    few, more = (_activations(model, layers, samples) for samples in (2, 3))
    traced, counted = [], set()
    for name, layer in layers.items():
        own = [p for p in layer.parameters(recurse=False) if p not in counted]
        counted.update(own)
        sizes = (
            sum(parameter.nbytes for parameter in own if parameter.requires_grad),
            sum(parameter.nbytes for parameter in own if not parameter.requires_grad),
            sum(buffer.nbytes for buffer in layer.buffers(recurse=False)),
            max(more[name] - few[name], 0),
        )
        if any(sizes):
            traced.append(TracedLayer(name, tuple(own[0].shape) if own else (), *sizes))
    return traced


def _activations(model: Model, layers: dict[str, nn.Module], samples: int) -> Counter[str]:
    """Bytes by layer. A tensor counts for the first layer that returns or saves it."""
    sizes, running = Counter[str](), ["network"]
    seen: dict[int, Tensor] = {}

    def count(tensor: Tensor) -> Tensor:
        if not tensor.is_sparse and (address := tensor.untyped_storage().data_ptr()) not in seen:
            seen[address] = tensor
            sizes[running[-1]] += tensor.untyped_storage().nbytes()
        return tensor.detach()

    def enter(name: str, *_: object) -> None:
        running.append(name)

    def leave(_layer: nn.Module, _inputs: object, output: object) -> None:
        for value in tree_leaves(output):
            if isinstance(value, Tensor):
                count(value)
        running.pop()

    with float32_defaults(), torch.random.fork_rng([]), ExitStack() as hooks:
        batch = model.split(_example(model.shape, samples))
        sums = [
            torch.rand(batch.bags_of(n).ids.numel(), matrix.dim, requires_grad=not matrix.frozen)
            for n, matrix in enumerate(model.matrices)
        ]
        seen |= {given.untyped_storage().data_ptr(): given for given in (batch.dense, *sums)}
        for name, layer in layers.items():
            hooks.enter_context(layer.register_forward_pre_hook(functools.partial(enter, name)))
            hooks.enter_context(layer.register_forward_hook(leave))
        with torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor):
            model.logits(batch, sums)
    return sizes


def _example(shape: InputShape, samples: int) -> Batch:
    ids = torch.zeros(samples, len(shape.tables), dtype=torch.int32)
    sequences = tuple(ids.new_zeros(samples, sequence.length) for sequence in shape.sequences)
    id_weights = torch.ones(ids.shape) if any(table.weighted for table in shape.tables) else None
    return Batch(torch.rand(samples, shape.dense), ids, id_weights=id_weights, sequences=sequences)


class _AllocationLimit(TorchFunctionMode):
    """Stops a network that is far too large while it is built, before it fills the host."""

    def __init__(self, limit: int) -> None:
        super().__init__()
        self.limit, self.allocated = limit, 0

    def __torch_function__(
        self, function: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if function is torch.empty and kwargs.get("device") != "meta":
            self.allocated += torch.empty(*args, **kwargs | {"device": "meta"}).nbytes
        if self.allocated > self.limit:
            raise DlrmError(
                f"the network's weights need over {format_bytes(self.limit)}, half of this host's "
                "free memory: lower model.dim, or the widths of its layers"
            )
        return function(*args, **kwargs)
