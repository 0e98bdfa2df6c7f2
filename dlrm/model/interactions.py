"""Ways to combine one vector [samples, dim] with the pooled rows [samples, tables, dim].

Each has `outputs`, the width of its result.
"""

from typing import Any

import torch
from torch import Tensor, nn

from dlrm.kernels import Kernels
from dlrm.model.fused import FusedModule, refuse_double_backward
from dlrm.model.mlp import Linear


class Dot(FusedModule):
    """The bottom output, then the dot product of each pair: -> [samples, dim + pairs].

    With n = tables + 1 there are n(n - 1)/2 pairs, or n(n + 1)/2 with `itself`. No parameters.
    """

    def __init__(self, tables: int, dim: int, itself: bool = False) -> None:
        super().__init__()
        self.itself = itself
        self.outputs = dim + (tables + 1) * (tables + 2 * itself) // 2

    def forward(self, bottom: Tensor, pooled: Tensor) -> Tensor:
        bottom, kernels = bottom.to(pooled.dtype), self.kernel_set(pooled)
        if torch.is_grad_enabled():
            return _DotFunction.apply(bottom, pooled, self.itself, kernels)
        return kernels.interact(bottom, pooled, self.itself)


class _DotFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, bottom: Tensor, pooled: Tensor, itself: bool, kernels: Kernels) -> Tensor:
        ctx.save_for_backward(bottom, pooled)
        ctx.itself, ctx.kernels = itself, kernels
        return kernels.interact(bottom, pooled, itself)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        refuse_double_backward()
        return *ctx.kernels.interact_backward(grad, *ctx.saved_tensors, ctx.itself), None, None


class Cat(nn.Module):
    """The bottom output, then each table's: -> [samples, (tables + 1) * dim]. No parameters."""

    def __init__(self, tables: int, dim: int) -> None:
        super().__init__()
        self.outputs = (tables + 1) * dim

    def forward(self, bottom: Tensor, pooled: Tensor) -> Tensor:
        return torch.cat([bottom, pooled.flatten(1)], 1)


class Cross(Cat):
    """DCNv2's low-rank cross network: -> [samples, width], with width = (tables + 1) * dim.

    From the concatenation `x0`, layer `i` makes `x = x0 * up_i(down_i(x)) + x`. `down_i` is a
    `Linear` from width to rank with no bias, and `up_i` a `Linear` back.
    """

    def __init__(self, tables: int, dim: int, layers: int, rank: int) -> None:
        super().__init__(tables, dim)
        for number in range(1, layers + 1):
            self.add_module(f"down{number}", Linear(self.outputs, rank, bias=False))
            self.add_module(f"up{number}", Linear(rank, self.outputs))

    def forward(self, bottom: Tensor, pooled: Tensor) -> Tensor:
        x = x0 = super().forward(bottom, pooled)
        layers = list(self.children())
        for down, up in zip(layers[::2], layers[1::2], strict=True):
            x = torch.addcmul(x, x0, up(down(x)))
        return x
