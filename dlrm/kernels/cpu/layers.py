"""Fully connected layers, forward and backward."""

import torch
from torch import Tensor

from dlrm.kernels.cpu import bf16, gemm
from dlrm.kernels.cpu.buffers import empty
from dlrm.kernels.cpu.launch import Kernel, Pointer, thread_range
from dlrm.kernels.cpu.simd import fma, load, reduce_sum, splat, store

_DTYPES = torch.float32, torch.bfloat16
_MAX_SKINNY = 8
"""Up to this many samples or outputs, plain dot products beat the GEMM and its packing."""


@Kernel
def _skinny_linear(
    y: Pointer,
    x: Pointer,
    weight: Pointer,
    bias: Pointer,
    samples: int,
    inputs: int,
    outputs: int,
    relu: bool,
) -> None:
    """One dot product for each value of `y`, in the order that reads the larger matrix once."""
    first, last = thread_range(outputs * samples)
    fewer = max(min(samples, outputs), 1)
    major, minor = divmod(first, fewer)
    for _ in range(first, last):
        sample, output = (major, minor) if samples > outputs else (minor, major)
        values, weights, sums = x + sample * inputs, weight + output * inputs, splat(0.0, 32)
        for k in range(0, inputs, 32):
            sums = fma(load(values + k, 32, inputs - k), load(weights + k, 32, inputs - k), sums)
        total = reduce_sum(sums) + bias[output] if bias else reduce_sum(sums)
        store(y + sample * outputs + output, splat(0.0 if relu and total < 0 else total, 1))
        major, minor = (major, minor + 1) if minor + 1 < fewer else (major + 1, 0)


def cast_parameters(
    weight: Tensor, bias: Tensor | None, dtype: torch.dtype
) -> tuple[Tensor, Tensor | None]:
    return bf16.converted(weight, dtype), bias


def linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, relu: bool, keep_nan: bool = True
) -> Tensor:
    (samples, inputs), outputs = x.shape, weight.shape[0]
    if weight.shape[1] != inputs:
        raise ValueError(f"a layer of {weight.shape[1]} inputs was given {inputs}")
    if x.dtype not in _DTYPES or weight.dtype not in _DTYPES:
        raise TypeError(f"the numba kernels take fp32 or bf16, not {x.dtype} by {weight.dtype}")
    if bias is not None and bias.dtype is not torch.float32:
        raise TypeError(f"the numba kernels take a bias in fp32 only, not {bias.dtype}")
    x, weight = x.contiguous(), bf16.converted(weight, x.dtype)
    is_skinny = samples <= _MAX_SKINNY or outputs <= _MAX_SKINNY
    if x.dtype is torch.bfloat16 and not is_skinny:
        return bf16.forward(x, weight, bias, relu)
    y = empty(samples, outputs, dtype=x.dtype)
    if is_skinny:
        cost_ns = samples * inputs * outputs // 8
        _skinny_linear(cost_ns, y, x, weight, bias, samples, inputs, outputs, relu)
    else:
        gemm.forward(y, x, weight, bias, relu)
    return y


def linear_backward(
    grad: Tensor,
    x: Tensor,
    weight: Tensor,
    relu_output: Tensor | None,
    weight_grad: Tensor,
    bias_grad: Tensor | None,
    needs_input_grad: bool,
) -> Tensor | None:
    grad, x, weight = grad.contiguous(), x.contiguous(), bf16.converted(weight, x.dtype)
    if x.dtype is torch.bfloat16:
        return bf16.backward(weight_grad, bias_grad, grad, relu_output, x, weight, needs_input_grad)
    x_grad = empty(*x.shape) if needs_input_grad else None
    gemm.backward(x_grad, weight_grad, bias_grad, grad, relu_output, x, weight)
    return x_grad
