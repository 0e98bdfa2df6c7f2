"""Ways to combine the bottom MLP's output [samples, dim] with the bags [samples, tables, dim]."""

from typing import Any

import torch
from torch import Tensor, nn

from dlrm.config import KernelName, ModelConfig
from dlrm.kernels import Kernels, kernels_for
from dlrm.model.mlp import Linear


class Dot(nn.Module):
    """The bottom output, then the dot product of each pair: -> [samples, dim + pairs].

    With n = tables + 1 there are n(n - 1)/2 pairs, or n(n + 1)/2 with `itself`. No parameters.
    """

    def __init__(self, tables: int, dim: int, itself: bool, kernels: KernelName) -> None:
        super().__init__()
        self.itself, self.kernels = itself, kernels
        self.outputs = dim + (tables + 1) * (tables + 2 * itself) // 2

    def forward(self, bottom: Tensor, bags: Tensor) -> Tensor:
        kernels = kernels_for(self.kernels, bottom.device.type)
        if torch.is_grad_enabled():
            return _DotFunction.apply(bottom, bags, self.itself, kernels)
        return kernels.interact(bottom, bags, self.itself)


class _DotFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, bottom: Tensor, bags: Tensor, itself: bool, kernels: Kernels) -> Tensor:
        ctx.save_for_backward(bottom, bags)
        ctx.itself, ctx.kernels = itself, kernels
        return kernels.interact(bottom, bags, itself)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return *ctx.kernels.interact_backward(grad, *ctx.saved_tensors, ctx.itself), None, None


class Cat(nn.Module):
    """The bottom output, then each bag: -> [samples, (tables + 1) * dim]. No parameters."""

    def __init__(self, tables: int, dim: int) -> None:
        super().__init__()
        self.outputs = (tables + 1) * dim

    def forward(self, bottom: Tensor, bags: Tensor) -> Tensor:
        return torch.cat([bottom, bags.flatten(1)], 1)


class Cross(Cat):
    """DCNv2's low-rank cross network: -> [samples, width], with width = (tables + 1) * dim.

    From the concatenation `x0`, layer `i` makes `x = x0 * up_i(down_i(x)) + x`. `down_i` is a
    `Linear` from width to rank with no bias, and `up_i` a `Linear` back.
    """

    def __init__(self, tables: int, dim: int, layers: int, rank: int, kernels: KernelName) -> None:
        super().__init__(tables, dim)
        for number in range(1, layers + 1):
            self.add_module(f"down{number}", Linear(self.outputs, rank, kernels, bias=False))
            self.add_module(f"up{number}", Linear(rank, self.outputs, kernels))

    def forward(self, bottom: Tensor, bags: Tensor) -> Tensor:
        x = x0 = super().forward(bottom, bags)
        layers = list(self.children())
        for down, up in zip(layers[::2], layers[1::2], strict=True):
            x = torch.addcmul(x, x0, up(down(x)))
        return x


def build_interaction(config: ModelConfig, tables: int, kernels: KernelName) -> Dot | Cat:
    if config.interaction == "dot":
        return Dot(tables, config.dim, config.itself, kernels)
    if config.interaction == "cross":
        return Cross(tables, config.dim, config.cross_layers, config.cross_rank, kernels)
    return Cat(tables, config.dim)
