"""What each layer keeps on one device."""

import functools
import math
from dataclasses import dataclass
from typing import Literal

from dlrm.batch import InputShape, TableShape
from dlrm.config import Config
from dlrm.memory.accounts import Layer, Usage
from dlrm.model import DLRM, DTYPES, Linear
from dlrm.optim import state_shapes

Mode = Literal["training", "inference"]

FP32 = 4
ID = 4
ROW_INDEX = 8
_GROUPING = 40
"""Bytes per id while ids are grouped by row: both sides of a sort, and the groups."""


@dataclass(frozen=True)
class Footprint:
    """A job as one of its devices sees it. Wherever a size depends on the ids, it is the worst."""

    shape: InputShape
    config: Config
    device: Literal["cpu", "cuda"]
    devices: int
    sharded: bool
    int8: bool = False
    """Whether inference reads quantized tables."""

    def share(self, batch_size: int) -> int:
        return -(-batch_size // self.devices)

    def splits(self, table: TableShape) -> bool:
        return self.sharded and table.rows > self.config.tables.shard_above_rows

    @property
    def stored_size(self) -> int:
        return DTYPES[self.config.tables.dtype].itemsize

    @property
    def compute_size(self) -> int:
        precision = self.config.training.precision
        return 2 if precision == "bf16" or (precision, self.device) == ("auto", "cuda") else FP32

    def layers(self, batch_size: int) -> list[Layer]:
        tables = [self.table(table, batch_size) for table in self.shape.tables]
        return [self._inputs(), *tables, *self.dense_layers]

    def total(self, mode: Mode, batch_size: int) -> int:
        usages = [getattr(layer, mode) for layer in self.layers(batch_size)]
        return sum(u.fixed_bytes + self.share(batch_size) * u.bytes_per_sample for u in usages)

    def table(self, table: TableShape, batch_size: int) -> Layer:
        dim, split = self.config.model.dim, self.splits(table)
        rows = -(-table.rows // self.devices) if split else table.rows
        states = state_shapes(self.config.optimizer.name, (), (rows, dim))
        weights = rows * dim * self.stored_size
        # Every device sees the global batch's ids, but groups a split table's for its share only.
        seen = table.ids_per_bag * self.devices
        grouped = table.ids_per_bag if split else seen
        # A fetched row, and later its gradient, lies once with its owner and once with its user.
        fetched = grouped * 2 * dim * self.stored_size if split else 0
        sums = grouped * dim * FP32 * (2 if split else self.devices > 1)
        # A CPU sums into as many rows as were touched. A GPU pads, so that shapes stay fixed.
        whole = sums and self.device == "cpu" and rows <= table.ids_per_bag * batch_size
        return Layer(
            name=f"tables/{table.name}",
            shape=(rows, dim),
            training=Usage(
                parameters=weights,
                gradients=rows * dim * FP32 if whole and not split else 0,
                optimizer_state=math.prod(states[1]) * FP32 if states else 0,
                activations_per_sample=dim * self.compute_size,
                buffers_per_sample=math.ceil(
                    seen * ROW_INDEX
                    + grouped * _GROUPING
                    + fetched
                    + (0 if whole and not split else sums)
                ),
            ),
            inference=Usage(
                parameters=rows * dim if self.int8 else weights,
                buffers=rows * FP32 * self.int8,
                activations_per_sample=dim * FP32,
                buffers_per_sample=math.ceil(table.ids_per_bag * ROW_INDEX + fetched),
            ),
        )

    def _inputs(self) -> Layer:
        ids = [table.ids_per_bag for table in self.shape.tables]
        offsets = len(ids) * ROW_INDEX * any(count != 1 for count in ids)
        sample = self.shape.dense * FP32 + math.ceil(sum(ids) * ID) + offsets
        # Training holds the global batch with its labels, and the next one on its way.
        return Layer(
            name="inputs",
            training=Usage(buffers_per_sample=2 * self.devices * (sample + FP32)),
            inference=Usage(buffers_per_sample=sample),
        )

    @functools.cached_property
    def dense_layers(self) -> list[Layer]:
        """The layers after the lookup, then `workspace`: what lives only within one of them."""
        model = DLRM.unallocated(self.shape, self.config)
        size, dim = self.compute_size, self.config.model.dim
        vectors = (len(self.shape.tables) + 1) * dim
        layers, passing = [], [(vectors, model.interaction.outputs)]
        for name, module in model.named_layers().items():
            if module is model.interaction:
                kept = Usage(activations_per_sample=module.outputs * size)
                layers.append(Layer(name=name, training=kept, inference=Usage()))
            elif isinstance(module, Linear):
                layers.append(self._linear(name, module, model))
                passing.append((module.inputs, module.outputs))
        # Backward holds a layer's output gradient, before and after ReLU's mask, and its input's.
        backward = max(inputs + 2 * outputs for inputs, outputs in passing) * size
        # Scoring frees each activation once it is used. A cross layer also needs its two inputs.
        crossing = 4 * vectors * (self.config.model.interaction == "cross")
        forward = max(crossing, *(inputs + outputs for inputs, outputs in passing)) * FP32
        workspace = Layer(
            name="workspace",
            training=Usage(buffers_per_sample=backward),
            inference=Usage(activations_per_sample=forward),
        )
        return [*layers, workspace]

    def _linear(self, name: str, layer: Linear, model: DLRM) -> Layer:
        values = sum(parameter.numel() for parameter in layer.parameters())
        ends_mlp = any(layer is list(mlp.children())[-1] for mlp in (model.bottom, model.top))
        dropped = self.config.model.dropout > 0 and layer.relu and not ends_mlp
        crossed = name.startswith("interaction/up")
        kept = layer.outputs * (2 if dropped or crossed else 1) * self.compute_size
        if ends_mlp and not layer.relu:
            kept = FP32 + layer.inputs * FP32 * (self.compute_size != FP32)
        return Layer(
            name=name,
            shape=tuple(layer.weight.shape),
            training=Usage(
                parameters=values * FP32,
                gradients=values * FP32,
                optimizer_state=values * FP32 * (self.config.optimizer.name != "sgd"),
                buffers=values * self.compute_size * (self.compute_size != FP32),
                activations_per_sample=kept,
            ),
            inference=Usage(parameters=values * FP32),
        )
