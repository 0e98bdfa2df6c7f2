"""The embedding tables."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from dlrm.batch import TableShape
from dlrm.kernels import RowGradient
from dlrm.model.fused import FusedModule


class Embeddings(FusedModule):
    """The sum of each bag's rows: ids and offsets, as in `Batch` -> [samples * tables, dim].

    All tables lie end to end in `weight`, so that one kernel serves them. Its gradient is sparse.
    It starts on the meta device: whoever places the tables gives them their memory.

    | Parameter  | Shape       | `dlrm` start       | `fan_in` start |
    | each table | [rows, dim] | U(±sqrt(1 / rows)) | N(0, 1)        |
    """

    starts: Tensor
    scales: Tensor | None

    def __init__(self, shapes: Sequence[TableShape], dim: int, dtype: torch.dtype) -> None:
        super().__init__()
        self.shapes, self.dim = tuple(shapes), dim
        starts = [0, *itertools.accumulate(table.rows for table in shapes)]
        self.spans = {
            table.name: slice(start, start + table.rows)
            for table, start in zip(shapes, starts, strict=False)
        }
        self.weight = nn.Parameter(torch.empty(starts[-1], dim, dtype=dtype, device="meta"))
        self.register_buffer("starts", torch.tensor(starts, device="cpu"), persistent=False)
        self.register_buffer("scales", None)

    def forward(self, ids: Tensor, offsets: Tensor | None, dtype: torch.dtype) -> Tensor:
        kernels = self.kernel_set(ids)
        rows = kernels.locate(ids, offsets, self.starts)
        if torch.is_grad_enabled():
            return _Lookup.apply(self.weight, self.scales, rows, offsets, dtype, kernels)
        return kernels.lookup(self.weight, self.scales, rows, offsets, dtype)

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
