"""Dropout whose mask depends on the step and the sample, and not on the device that has it."""

import zlib
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dlrm.kernels import Kernels


class DropoutSeed(NamedTuple):
    key: Tensor
    """int64 scalar, on the device."""
    first_sample: int = 0
    """Where this device's samples start in the global batch."""

    def derive(self, name: str) -> "DropoutSeed":
        """A seed whose masks are independent of those under any other name."""
        return DropoutSeed(self.key ^ zlib.crc32(name.encode()), self.first_sample)


def dropout(x: Tensor, rate: float, seed: DropoutSeed, kernels: Kernels) -> Tensor:
    """Zeroes a share `rate` of [samples, ...], and scales the rest up."""
    if x.dim() > 2:
        return dropout(x.flatten(1), rate, seed, kernels).view(x.shape)
    return _Dropout.apply(x, rate, seed, kernels)


class _Dropout(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, rate: float, seed: DropoutSeed, kernels: Kernels) -> Tensor:
        ctx.drop = lambda values: kernels.dropout(values, rate, *seed)
        return ctx.drop(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.drop(grad), None, None, None
