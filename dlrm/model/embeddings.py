"""The embedding tables."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from dlrm.batch import Bags, TableShape
from dlrm.kernels import Kernels, RowGradient
from dlrm.model.fused import FusedModule


class Embeddings(FusedModule):
    """The sum of each bag's rows: ids and offsets, as in `Batch` -> [samples * tables, dim].

    All tables lie end to end in `weight`, so that one kernel serves them. Its gradient is sparse.
    It starts on the meta device: whoever places the tables gives them their memory. With `by_row`,
    the ids count over the whole matrix, and bags come in any order.

    | Parameter  | Shape       | `dlrm` start       | `fan_in` start |
    | each table | [rows, dim] | U(±sqrt(1 / rows)) | N(0, 1)        |
    """

    starts: Tensor
    scales: Tensor | None

    def __init__(
        self,
        shapes: Sequence[TableShape],
        dim: int,
        dtype: torch.dtype,
        frozen: bool = False,
        by_row: bool = False,
    ) -> None:
        super().__init__()
        self.shapes, self.dim, self.frozen, self.by_row = tuple(shapes), dim, frozen, by_row
        starts = [0, *itertools.accumulate(table.rows for table in shapes)]
        self.spans = {
            table.name: slice(start, start + table.rows)
            for table, start in zip(shapes, starts, strict=False)
        }
        self.set_weight(torch.empty(starts[-1], dim, dtype=dtype, device="meta"))
        starts = [0, starts[-1]] if by_row else starts
        self.register_buffer("starts", torch.tensor(starts, device="cpu"), persistent=False)
        self.register_buffer("scales", None)

    def set_weight(self, weight: Tensor, requires_grad: bool = True) -> None:
        self.weight = nn.Parameter(weight, requires_grad and not self.frozen)

    def forward(self, ids: Tensor, offsets: Tensor | None, dtype: torch.dtype) -> Tensor:
        if torch.compiler.is_exporting():
            return self._exportable(ids, offsets)
        kernels = self.kernel_set(ids)
        rows = kernels.locate(ids, offsets, self.starts)
        if torch.is_grad_enabled():
            return _Lookup.apply(self.weight, self.scales, rows, offsets, dtype, kernels)
        return kernels.lookup(self.weight, self.scales, rows, offsets, dtype)

    def _exportable(self, ids: Tensor, offsets: Tensor | None) -> Tensor:
        """The lookup in operations that ONNX has."""
        if not self.shapes:
            return torch.zeros(0, self.dim)
        rows = ids if self.by_row else exportable_locate(ids, offsets, self.starts)
        return _scattered(functional.embedding(rows, self.weight).float(), offsets)

    def extra_repr(self) -> str:
        return f"{len(self.shapes)} tables, {len(self.weight):,} rows of {self.dim}"


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        weight, scales, ctx.rows, ctx.offsets, dtype, ctx.kernels = arguments
        ctx.shape, ctx.dtype = weight.shape, weight.dtype
        return ctx.kernels.lookup(weight, scales, ctx.rows, ctx.offsets, dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        groups = ctx.kernels.group(ctx.rows, ctx.offsets, ctx.shape[0])
        count = int(groups.count)
        sums = ctx.kernels.sum_rows(RowGradient(groups, grad.contiguous()))[:count].to(ctx.dtype)
        sparse = torch.sparse_coo_tensor(
            groups.rows[None, :count], sums, ctx.shape, is_coalesced=True, check_invariants=False
        )
        return sparse, None, None, None, None, None


def bag_numbers(offsets: Tensor, ids: int) -> Tensor:
    """The bag of each of so many ids, which the offsets cover exactly."""
    ends = offsets[1:]
    return offsets.new_zeros(ids + 1).scatter_add(0, ends, torch.ones_like(ends)).cumsum(0)[:-1]


def table_numbers(ids: Tensor, offsets: Tensor | None, tables: int) -> Tensor:
    """The table of each of the flat `ids`, where bags go round so many tables."""
    count = ids.shape[0]
    bags = (
        torch.arange(count, device=ids.device) if offsets is None else bag_numbers(offsets, count)
    )
    return bags % tables


def exportable_locate(ids: Tensor, offsets: Tensor | None, table_starts: Tensor) -> Tensor:
    """`Kernels.locate` in operations that ONNX has, none of which can raise an error.

    An id outside its table gets a row far past the last, which the runtime's lookup refuses.
    """
    ids = ids.flatten()
    tables = table_numbers(ids, offsets, len(table_starts) - 1)
    rows = ids + table_starts[tables]
    return rows.where((ids >= 0) & (rows < table_starts[tables + 1]), 1 << 62)


def sum_bags(vectors: Tensor, bags: Bags, kernels: Kernels) -> Tensor:
    """The weighted sums of `vectors` [ids, dim], which the bags hold once each and in order."""
    if torch.compiler.is_exporting():
        weighted = vectors if bags.weights is None else vectors * bags.weights[:, None]
        return _scattered(weighted, bags.offsets)
    return _SumBags.apply(vectors, bags, kernels)


def _scattered(vectors: Tensor, offsets: Tensor | None) -> Tensor:
    if offsets is None:
        return vectors
    count, dim = vectors.shape
    bags = bag_numbers(offsets, count)[:, None].expand(-1, dim)
    return vectors.new_zeros(offsets.shape[0] - 1, dim).scatter_add(0, bags, vectors)


class _SumBags(torch.autograd.Function):
    """Unlike `scatter_add`, the kernels add in a fixed order on a GPU too."""

    @staticmethod
    def forward(ctx: Any, vectors: Tensor, bags: Bags, kernels: Kernels) -> Tensor:
        ctx.bags, ctx.kernels = bags, kernels
        return kernels.lookup(vectors, bags.weights, bags.ids, bags.offsets, vectors.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        ids, offsets, weights = ctx.bags
        owners = ids if offsets is None else bag_numbers(offsets, len(ids))
        each = ctx.kernels.lookup(grad.contiguous(), None, owners, None, grad.dtype)
        return each if weights is None else each.mul_(weights[:, None]), None, None
