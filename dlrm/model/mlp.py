"""Fully connected layers."""

import itertools
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn

from dlrm.config import KernelName
from dlrm.kernels import kernels_for


class Noise(NamedTuple):
    """What keys dropout, so that a sample's mask is the same on whichever device it lands."""

    key: Tensor
    first_sample: int = 0


class Linear(nn.Module):
    """`y = x @ weight.T + bias`, then ReLU if asked: [samples, inputs] -> [samples, outputs].

    | Parameter | Shape             | `dlrm` start                       | `fan_in` start       |
    | weight    | [outputs, inputs] | N(0, sqrt(2 / (inputs + outputs))) | U(±sqrt(1 / inputs)) |
    | bias      | [outputs]         | N(0, sqrt(1 / outputs))            | U(±sqrt(1 / inputs)) |
    """

    def __init__(
        self, inputs: int, outputs: int, kernels: KernelName, relu: bool = False, bias: bool = True
    ) -> None:
        super().__init__()
        self.inputs, self.outputs, self.kernels, self.relu = inputs, outputs, kernels, relu
        self.weight = nn.Parameter(torch.empty(outputs, inputs))
        self.bias = nn.Parameter(torch.empty(outputs)) if bias else None
        self.overwrites_grad = False
        """Whether backward writes straight into `.grad`, rather than adding to it."""

    def forward(self, x: Tensor) -> Tensor:
        if torch.is_grad_enabled():
            return _LinearFunction.apply(x, self.weight, self.bias, self)
        return kernels_for(self.kernels, x.device.type).linear(x, self.weight, self.bias, self.relu)

    def extra_repr(self) -> str:
        return f"{self.inputs} -> {self.outputs}" + ", relu" * self.relu


class _LinearFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, layer: Linear) -> Tensor:
        ctx.layer, ctx.kernels = layer, kernels_for(layer.kernels, x.device.type)
        y = ctx.kernels.linear(x, weight, bias, layer.relu)
        ctx.save_for_backward(x, weight, bias, y if layer.relu else None)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, bias, relu_output = ctx.saved_tensors
        in_place = ctx.layer.overwrites_grad
        grads = [
            None if value is None else value.grad if in_place else torch.empty_like(value)
            for value in (weight, bias)
        ]
        x_grad = ctx.kernels.linear_backward(
            grad, x, weight, relu_output, *grads, ctx.needs_input_grad[0]
        )
        return x_grad, *((None, None) if in_place else grads), None


class _Dropout(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, rate: float, noise: Noise, kernels: KernelName) -> Tensor:
        ctx.drop = lambda values: kernels_for(kernels, x.device.type).dropout(values, rate, *noise)
        return ctx.drop(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.drop(grad), None, None, None


def dropout(x: Tensor, rate: float, noise: Noise, place: str, kernels: KernelName) -> Tensor:
    """Zeroes a share `rate` of [samples, width], with a mask of its own for each `place`."""
    key = noise.key ^ zlib.crc32(place.encode())
    return _Dropout.apply(x, rate, Noise(key, noise.first_sample), kernels)


class MLP(nn.Module):
    """Layers `fc1`, `fc2`...: [samples, widths[0]] -> [samples, widths[-1]].

    ReLU follows each layer but one that gives a logit, which is also always computed in fp32.
    Dropout follows each layer but the last.
    """

    def __init__(
        self, widths: Sequence[int], kernels: KernelName, dropout: float, gives_logit: bool
    ) -> None:
        super().__init__()
        self.kernels, self.dropout, self.gives_logit = kernels, dropout, gives_logit
        for number, (inputs, outputs) in enumerate(itertools.pairwise(widths), 1):
            is_logit = gives_logit and number == len(widths) - 1
            self.add_module(f"fc{number}", Linear(inputs, outputs, kernels, relu=not is_logit))

    def forward(self, x: Tensor, noise: Noise | None = None) -> Tensor:
        *hidden, (_, last) = cast("dict[str, Linear]", self._modules).items()
        for name, layer in hidden:
            x = layer(x)
            if self.dropout and noise is not None:
                x = dropout(x, self.dropout, noise, f"{self.gives_logit}/{name}", self.kernels)
        return last(x.float() if self.gives_logit else x)
