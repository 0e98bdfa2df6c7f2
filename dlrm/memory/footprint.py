"""What each layer keeps on one device."""

import functools
import math
from dataclasses import dataclass
from typing import Literal

from dlrm.batch import InputShape, TableShape
from dlrm.config import Config
from dlrm.kernels import kernel_name
from dlrm.memory.accounts import Layer, Usage
from dlrm.model import DLRM, DTYPES, Linear, checked_dtype
from dlrm.optim import state_shapes

Mode = Literal["training", "inference"]

FP32 = 4
ID = 4
ROW_INDEX = 8
_GROUPING = 40
"""Bytes per id while ids are grouped by row: its row, both sides of a sort, and the groups."""
_FACTOR_COPY = 1.05
"""The size of a matrix once it is packed for a product, at most."""


@dataclass(frozen=True)
class Footprint:
    """A job as one of its devices sees it. Wherever a size depends on the ids, it is the worst."""

    shape: InputShape
    config: Config
    device: Literal["cpu", "cuda"]
    devices: int
    sharded: bool
    int8: bool = False
    """Whether inference reads quantized tables, which are never split."""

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
        if precision == "auto":
            precision = "bf16" if self.device == "cuda" else "fp32"
        return checked_dtype(precision, kernel_name(self.config.kernels, self.device)).itemsize

    def layers(self, batch_size: int) -> list[Layer]:
        tables = [self.table(table, batch_size) for table in self.shape.tables]
        return [self._inputs(), *tables, *self.dense_layers]

    def total(self, mode: Mode, batch_size: int) -> int:
        usages = [getattr(layer, mode) for layer in self.layers(batch_size)]
        return sum(u.fixed_bytes + self.share(batch_size) * u.bytes_per_sample for u in usages)

    def table(self, table: TableShape, batch_size: int) -> Layer:
        dim, ids, split = self.config.model.dim, table.ids_per_bag, self.splits(table)
        rows = -(-table.rows // self.devices) if split else table.rows
        states = state_shapes(self.config.optimizer.name, (), (rows, dim))
        weights = rows * dim * self.stored_size
        # Sharding copies rows to a working table. A split table's owner holds a copy as it sends.
        copies = 2 if split else int(self.sharded)
        # Every device groups the global batch's ids. Sharding groups its share thrice more.
        grouped = ids * (self.devices + 3 * self.sharded)
        per_sample = grouped * _GROUPING + copies * ids * dim * (self.stored_size + FP32)
        gradients = 0
        if self.devices > 1 and not split:
            # The all-reduced sums: a line per touched row, or per id where a graph needs one size.
            padded = self.device == "cuda" and not self.sharded
            if padded or rows > ids * batch_size:
                per_sample += ids * self.devices * dim * FP32
            else:
                gradients = rows * dim * FP32
        scoring = ids * (3 * _GROUPING + copies * dim * self.stored_size)
        if self.int8 or not self.sharded:
            scoring = ids * ROW_INDEX
        return Layer(
            name=f"tables/{table.name}",
            shape=(rows, dim),
            training=Usage(
                parameters=weights,
                gradients=gradients,
                optimizer_state=math.prod(states[1]) * FP32 if states else 0,
                activations_per_sample=dim * self.compute_size,
                buffers_per_sample=math.ceil(per_sample) + dim * self.compute_size,
            ),
            inference=Usage(
                parameters=table.rows * dim if self.int8 else weights,
                buffers=table.rows * FP32 * self.int8,
                activations_per_sample=dim * FP32,
                buffers_per_sample=math.ceil(scoring),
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
            inference=Usage(buffers_per_sample=sample * (self.devices if self.sharded else 1)),
        )

    @functools.cached_property
    def dense_layers(self) -> list[Layer]:
        """The layers after the lookup, then `workspace`: the matrix kernels' copies of a factor.

        Each activation and its gradient count for the whole step, since allocators keep them.
        """
        model = DLRM.unallocated(self.shape, self.config)
        layers, widest = [], 0
        for name, module in model.named_layers().items():
            if module is model.interaction:
                layers.append(self._layer(name, (), 0, model.interaction.outputs))
            elif isinstance(module, Linear):
                values = sum(parameter.numel() for parameter in module.parameters())
                layer = self._layer(name, tuple(module.weight.shape), values, module.outputs)
                layers.append(layer)
                widest = max(widest, module.inputs, module.outputs)
        workspace = Layer(
            name="workspace",
            training=Usage(buffers_per_sample=round(2 * _FACTOR_COPY * widest * self.compute_size)),
            inference=Usage(buffers_per_sample=round(_FACTOR_COPY * widest * FP32)),
        )
        return [*layers, workspace]

    def _layer(self, name: str, shape: tuple[int, ...], values: int, outputs: int) -> Layer:
        model, optimizer, size = self.config.model, self.config.optimizer, self.compute_size
        block, _, number = name.partition("/fc")
        hidden = {"bottom": len(model.bottom) * bool(self.shape.dense), "top": len(model.top)}
        dropped = model.dropout > 0 and block in hidden and int(number) <= hidden[block]
        # A cross layer keeps its product with the first input too.
        kept = outputs * (2 if name.startswith("interaction/up") else 1)
        trained = kept * (2 if dropped else 1) * size
        # The first-order layer has a gradient of its own for all the bags.
        gradient = values * FP32 if name == "first_order" else trained
        return Layer(
            name=name,
            shape=shape,
            training=Usage(
                parameters=values * FP32,
                gradients=values * FP32,
                optimizer_state=values * FP32 * ((optimizer.name != "sgd") + optimizer.average),
                buffers=0 if size == FP32 else values * size,
                activations_per_sample=trained,
                buffers_per_sample=gradient,
            ),
            inference=Usage(parameters=values * FP32, activations_per_sample=kept * FP32),
        )
