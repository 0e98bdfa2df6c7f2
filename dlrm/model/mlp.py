"""Fully connected layers on the tuned kernels."""

import itertools
import math
from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any, cast

import torch
from torch import Tensor, nn

from dlrm.model.dropout import DropoutSeed, dropout
from dlrm.model.fused import FusedModule, refuse_double_backward
from dlrm.model.precision import autocast, autocast_dtype

constant_casts: ContextVar[dict["Linear", tuple[Tensor, Tensor | None]]] = ContextVar("casts")
"""Set by a caller whose weights do not change, for each layer to keep its bf16 copies in."""


class Linear(FusedModule):
    """`y = x @ weight.T + bias`, then ReLU if asked: [..., inputs] -> [..., outputs].

    Under autocast it computes in autocast's dtype, unless it is `fp32`.

    | Parameter | Shape             | Start                              |
    | weight    | [outputs, inputs] | N(0, sqrt(2 / (inputs + outputs))) |
    | bias      | [outputs]         | 0                                  |
    """

    def __init__(
        self, inputs: int, outputs: int, relu: bool = False, bias: bool = True, fp32: bool = False
    ) -> None:
        super().__init__()
        self.inputs, self.outputs, self.relu, self.fp32 = inputs, outputs, relu, fp32
        std = math.sqrt(2 / (inputs + outputs))
        self.weight = nn.Parameter(torch.empty(outputs, inputs).normal_(std=std))
        self.bias = nn.Parameter(torch.zeros(outputs)) if bias else None
        self.grad_buffers: dict[int, Tensor] = {}
        """By a parameter's `id`: where its first gradient goes, past autograd, to save a copy."""
        self.guarded = False
        """Whether the caller checks this layer's gradients for NaN, so that ReLU may be fused."""

    def forward(self, x: Tensor) -> Tensor:
        if x.dim() != 2:
            return self.forward(x.reshape(-1, self.inputs)).view(*x.shape[:-1], self.outputs)
        if dtype := autocast_dtype(x):
            with autocast(x, torch.float32):
                return self.forward(x.float() if self.fp32 else x.to(dtype))
        if torch.is_grad_enabled():
            return _LinearFunction.apply(x, self.weight, self.bias, self)
        kernels, weight, bias = self.kernel_set(x), self.weight, self.bias
        if x.dtype == weight.dtype:
            return kernels.linear(x, weight, bias, self.relu)
        if self not in (casts := constant_casts.get({})):
            casts[self] = kernels.cast_parameters(weight, bias, x.dtype)
        return kernels.linear(x, *casts[self], self.relu)

    def extra_repr(self) -> str:
        return f"{self.inputs} -> {self.outputs}" + ", relu" * self.relu


class _LinearFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, layer: Linear) -> Tensor:
        ctx.layer, ctx.kernels = layer, layer.kernel_set(x)
        cast_weight, cast_bias = ctx.kernels.cast_parameters(weight, bias, x.dtype)
        # A NaN in `x` reaches the weight's gradient whatever ReLU does, where a guard sees it.
        is_guarded = layer.guarded and weight.requires_grad
        y = ctx.kernels.linear(x, cast_weight, cast_bias, layer.relu, keep_nan=not is_guarded)
        ctx.save_for_backward(x, weight, cast_weight, bias, y if layer.relu else None)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        refuse_double_backward()
        x, weight, cast_weight, bias, relu_output = ctx.saved_tensors
        buffers = ctx.layer.grad_buffers
        weight_buffer, bias_buffer = buffers.pop(id(weight), None), buffers.pop(id(bias), None)
        weight_grad = torch.empty_like(weight) if weight_buffer is None else weight_buffer
        bias_grad = (
            torch.empty_like(bias) if bias_buffer is None and bias is not None else bias_buffer
        )
        x_grad = ctx.kernels.linear_backward(
            grad, x, cast_weight, relu_output, weight_grad, bias_grad, ctx.needs_input_grad[0]
        )
        return (
            x_grad,
            weight_grad if weight_buffer is None else None,
            bias_grad if bias_buffer is None else None,
            None,
        )


class MLP(FusedModule):
    """Layers `fc1`, `fc2`...: [samples, widths[0]] -> [samples, widths[-1]].

    ReLU follows each layer, and dropout each but the last. With `logits`, the last layer has no
    ReLU and always computes in fp32.
    """

    def __init__(self, widths: Sequence[int], dropout: float = 0.0, logits: bool = False) -> None:
        super().__init__()
        self.dropout, self.logits = dropout, logits
        for number, (inputs, outputs) in enumerate(itertools.pairwise(widths), 1):
            is_logit = logits and number == len(widths) - 1
            self.add_module(f"fc{number}", Linear(inputs, outputs, not is_logit, fp32=is_logit))

    def forward(self, x: Tensor, seed: DropoutSeed | None = None) -> Tensor:
        """Without a `seed`, dropout draws one from torch's generator."""
        *hidden, (_, last) = cast("dict[str, Linear]", self._modules).items()
        for name, layer in hidden:
            x = layer(x)
            if self.dropout and self.training:
                seed = seed or DropoutSeed(torch.randint(2**32, (), device=x.device))
                own_seed = seed.derive(f"{self.logits}/{name}")
                x = dropout(x, self.dropout, own_seed, self.kernel_set(x))
        return last(x)
