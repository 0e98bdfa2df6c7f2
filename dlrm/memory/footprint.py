"""What each layer keeps on one device."""

import functools
import math
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, cast

import torch

from dlrm.batch import InputShape
from dlrm.config import Config
from dlrm.kernels import kernel_name
from dlrm.memory.memory_report import Layer, Usage
from dlrm.memory.tracing import TracedLayer, Tracer
from dlrm.metrics import HISTOGRAM_BYTES
from dlrm.model import DTYPES, compute_dtype
from dlrm.model.layout import is_plain, stored_parts
from dlrm.optim import state_shapes

Mode = Literal["training", "inference"]

FP32 = 4
ID = 4
ROW_INDEX = 8
_GROUPING = 40
"""Bytes per id while ids are grouped by row: its row, both sides of a sort, and the groups."""
_ROUTING = 320
"""Bytes per id of a device's share, for the plans of the four batches that are on their way."""
_UNION = 72
"""Bytes per row that a replica hears of, while the union is sorted and until its step."""
_FLAGS = 32
"""Bytes per row of a small table beside sharded ones, to find the touched rows of three batches."""
_BATCHES_HELD = 8
"""Those on their way, and on a GPU those whose steps are still queued."""
_CUBLAS_BYTES, _NCCL_BYTES = 1 << 27, 1 << 30
"""Allowances, since neither library tells what it will take."""
_FACTOR_COPY = 1.09
"""The size of a matrix once it is packed for a product, at most."""


class StoredTable(NamedTuple):
    """A table, or its quotient or remainder."""

    name: str
    rows: int
    dim: int
    ids: float
    """How many of its rows a sample reads, histories included."""
    vectors: int
    """How many vectors those become."""
    frozen: bool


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
    tracer: Tracer = field(default_factory=Tracer)

    def share(self, batch_size: int) -> int:
        return -(-batch_size // self.devices)

    def splits(self, table: StoredTable) -> bool:
        return self.sharded and table.rows > self.config.tables.shard_above_rows

    @property
    def stored_size(self) -> int:
        return DTYPES[self.config.tables.dtype].itemsize

    @property
    def labels(self) -> int:
        return max(len(self.config.data.labels), 1)

    @functools.cached_property
    def compute_size(self) -> int:
        precision, kernels = self.config.training.precision, self.config.kernels
        return compute_dtype(precision, kernels, torch.device(self.device)).itemsize

    @functools.cached_property
    def tables(self) -> list[StoredTable]:
        stored = []
        for table in self.shape.tables:
            history = sum(own.length for own in self.shape.sequences if own.table == table.name)
            # Such ids are looked up one by one, and then summed.
            alone = table.ids_per_bag if table.weighted or table.collisions else 0
            stored += [
                StoredTable(
                    part.name,
                    part.rows,
                    cast(int, part.dim),
                    ids=table.ids_per_bag + history,
                    vectors=math.ceil(1 + history + alone),
                    frozen=table.frozen,
                )
                for part in stored_parts(table, self.config.model.table_dim)
            ]
        return stored

    def layers(self, batch_size: int) -> list[Layer]:
        tables = [self.table(table, batch_size) for table in self.tables]
        layers = [self._inputs(), *tables, *self.dense_layers]
        return layers + self._gpu_extras if self.device == "cuda" else layers

    def total(self, mode: Mode, batch_size: int) -> int:
        usages = [getattr(layer, mode) for layer in self.layers(batch_size)]
        return sum(u.fixed_bytes + self.share(batch_size) * u.bytes_per_sample for u in usages)

    def table(self, table: StoredTable, batch_size: int) -> Layer:
        dim, ids, split = table.dim, table.ids, self.splits(table)
        rows = -(-table.rows // self.devices) if split else table.rows
        states = state_shapes(self.config.optimizer.table_rule, (rows, dim)).values()
        weights, values = rows * dim * self.stored_size, table.vectors * dim
        # Sharding copies rows to a working table. A split table's owner holds a copy as it sends.
        copies = 2 if split else int(self.sharded)
        per_id = _GROUPING if self.devices == 1 else _ROUTING
        per_sample = ids * (per_id + copies * dim * (self.stored_size + FP32))
        gradients = 0
        if self.devices > 1 and not (split or table.frozen):
            # The all-reduced sums have a line per row that any device touches.
            if rows > ids * batch_size:
                per_sample += ids * self.devices * dim * FP32
            else:
                gradients = rows * dim * FP32
            per_sample += 0 if self.sharded else ids * self.devices * _UNION
        scoring = ids * (3 * _GROUPING + copies * dim * self.stored_size)
        if self.int8 or not self.sharded:
            scoring = ids * ROW_INDEX
        # Where a lookup serves several uses, their gradients are then joined.
        gradient_copies = 0 if table.frozen else 1 if self._is_plain else 2
        return Layer(
            name=f"tables/{table.name}",
            shape=(rows, dim),
            training=Usage(
                parameters=weights,
                gradients=gradients,
                buffers=rows * _FLAGS * (self.sharded and not split),
                optimizer_state=0 if table.frozen else sum(map(math.prod, states)) * FP32,
                activations_per_sample=values * self.compute_size,
                buffers_per_sample=math.ceil(per_sample)
                + gradient_copies * values * self.compute_size,
            ),
            inference=Usage(
                parameters=table.rows * dim if self.int8 else weights,
                buffers=table.rows * FP32 * self.int8,
                activations_per_sample=values * FP32,
                buffers_per_sample=math.ceil(scoring),
            ),
        )

    @functools.cached_property
    def _is_plain(self) -> bool:
        return is_plain(self.shape, self.config.model.table_dim)

    def _inputs(self) -> Layer:
        ids = [table.ids_per_bag for table in self.shape.tables]
        offsets = len(ids) * ROW_INDEX * any(count != 1 for count in ids)
        per_id = ID + FP32 * any(table.weighted for table in self.shape.tables)
        sample = self.shape.dense * FP32 + math.ceil(sum(ids) * per_id) + offsets
        if not self._is_plain:  # The histories, and the split batch's rows and offsets.
            sample += sum(sequence.length for sequence in self.shape.sequences) * ID
            sample += (
                math.ceil(sum(t.ids + t.vectors * bool(offsets) for t in self.tables)) * ROW_INDEX
            )
        return Layer(
            name="inputs",
            training=Usage(buffers_per_sample=_BATCHES_HELD * (sample + self.labels * FP32)),
            inference=Usage(buffers_per_sample=sample * (self.devices if self.sharded else 1)),
        )

    @functools.cached_property
    def _gpu_extras(self) -> list[Layer]:
        """What a GPU holds beside one step."""
        libraries = Usage(buffers=_CUBLAS_BYTES + _NCCL_BYTES * (self.devices > 1))
        histograms = Usage(buffers=self.labels * HISTOGRAM_BYTES)
        layers = [
            Layer(name="validation", training=histograms, inference=Usage()),
            Layer(name="libraries", training=libraries, inference=libraries),
        ]
        if not self.config.replay or kernel_name(self.config.kernels, "cuda") != "triton":
            return layers
        # Graphs keep a step's memory to themselves, so a step that runs eagerly needs it again.
        values = sum(table.vectors * table.dim for table in self.tables)
        # On several devices, the full and the short batch's graphs each keep the bags' gradients.
        pooled = values * self.compute_size * (2 if self.devices == 1 else 3)
        ids = math.ceil(sum(table.ids for table in self.tables) * _GROUPING)
        step = pooled + ids + sum(layer.training.bytes_per_sample for layer in self.dense_layers)
        scoring = values * FP32
        scoring += sum(layer.inference.bytes_per_sample for layer in self.dense_layers)
        usages = Usage(buffers_per_sample=step), Usage(buffers_per_sample=scoring)
        return [Layer(name="graphs", training=usages[0], inference=usages[1]), *layers]

    @functools.cached_property
    def dense_layers(self) -> list[Layer]:
        """The layers after the lookup, then `workspace`: the matrix kernels' copies of a factor.

        Each activation and its gradient count for the whole step, since allocators keep them.
        """
        traced = self.tracer(self.shape, self.config)
        widest = max((width for layer in traced for width in layer.shape), default=0)
        workspace = Layer(
            name="workspace",
            training=Usage(buffers_per_sample=round(2 * _FACTOR_COPY * widest * self.compute_size)),
            inference=Usage(buffers_per_sample=round(_FACTOR_COPY * widest * FP32)),
        )
        return [*map(self._layer, traced), workspace]

    def _layer(self, layer: TracedLayer) -> Layer:
        optimizer, size, trained = self.config.optimizer, self.compute_size, layer.trained_bytes
        states = state_shapes(optimizer.dense_rule, (trained // FP32,), parameters=0).values()
        weights, activations = trained + layer.frozen_bytes, layer.activation_bytes * size // FP32
        return Layer(
            name=layer.name,
            shape=layer.shape,
            training=Usage(
                parameters=weights,
                gradients=trained,
                optimizer_state=sum(map(math.prod, states)) * FP32 + trained * optimizer.average,
                buffers=layer.buffer_bytes + (0 if size == FP32 else weights * size // FP32),
                activations_per_sample=activations,
                buffers_per_sample=activations,
            ),
            inference=Usage(
                parameters=weights,
                buffers=layer.buffer_bytes,
                activations_per_sample=layer.activation_bytes,
            ),
        )
