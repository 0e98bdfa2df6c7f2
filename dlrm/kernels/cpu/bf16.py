"""Fully connected layers in bf16: oneDNN for the products, and one pass between each two."""

import torch
from torch import Tensor

from dlrm.kernels.cpu.buffers import empty, scratch
from dlrm.kernels.cpu.launch import Kernel, Pointer, barrier, thread_range
from dlrm.kernels.cpu.simd import load, relu_lanes, splat, store, where_positive
from dlrm.kernels.instructions import cpu_has_bf16

_LANES = 32
_BLOCK_ROWS = 32
"""The bias gradient is summed by blocks of rows, which do not depend on the thread count."""
_NO_RELU = empty(0, dtype=torch.bfloat16)
"""A null bf16 pointer: None would be typed as fp32 and compile a second variant."""


@Kernel
def _convert(out: Pointer, source: Pointer, count: int) -> None:
    first, last = thread_range((count + _LANES - 1) // _LANES)
    for k in range(first * _LANES, last * _LANES, _LANES):
        store(out + k, load(source + k, _LANES, count - k), count - k)


def converted(values: Tensor, dtype: torch.dtype) -> Tensor:
    """`values.to(dtype)` between fp32 and bf16, in pooled memory."""
    if values.dtype == dtype:
        return values
    out = empty(*values.shape, dtype=dtype)
    _convert(out.numel() // 8, out, values.contiguous(), out.numel())
    return out


def _matmul(left: Tensor, right: Tensor) -> Tensor:
    """Summed in fp32 and rounded once."""
    if not cpu_has_bf16():  # There torch's own bf16 product is many times slower than this.
        return converted(left.float() @ right.float(), torch.bfloat16)
    return torch.mm(left, right, out=empty(left.shape[0], right.shape[1], dtype=torch.bfloat16))


@Kernel
def _add_bias(y: Pointer, bias: Pointer, rows: int, width: int, relu: bool) -> None:
    """In place, then ReLU if asked. oneDNN's own ReLU would turn NaN into 0."""
    first, last = thread_range(rows)
    for row in range(first, last):
        for k in range(0, width, _LANES):
            values = load(y + row * width + k, _LANES, width - k)
            if bias:
                values += load(bias + k, _LANES, width - k)
            store(y + row * width + k, relu_lanes(values) if relu else values, width - k)


def forward(x: Tensor, weight: Tensor, bias: Tensor | None, relu: bool) -> Tensor:
    """`x @ weight.T + bias`, then ReLU if asked. Only `bias` is fp32."""
    y = _matmul(x, weight.T)
    if relu or bias is not None:
        _add_bias(y.numel() // 8, y, bias, *y.shape, relu)
    return y


@Kernel
def _mask_and_sum(
    masked: Pointer,
    bias_grad: Pointer,
    block_sums: Pointer,
    grad: Pointer,
    relu_output: Pointer,
    rows: int,
    width: int,
) -> None:
    """`masked` is `grad` where `relu_output` is positive, and `bias_grad` its columns' sums."""
    blocks = (rows + _BLOCK_ROWS - 1) // _BLOCK_ROWS
    first, last = thread_range(blocks)
    for block in range(first, last):
        sums = block_sums + block * width
        for row in range(block * _BLOCK_ROWS, min((block + 1) * _BLOCK_ROWS, rows)):
            for k in range(0, width, _LANES):
                at, count = row * width + k, width - k
                values = load(grad + at, _LANES, count)
                if relu_output:
                    values = where_positive(values, load(relu_output + at, _LANES, count))
                    store(masked + at, values, count)
                if row % _BLOCK_ROWS:
                    values += load(sums + k, _LANES, count)
                store(sums + k, values, count)
    barrier()
    first, last = thread_range((width + _LANES - 1) // _LANES if bias_grad else 0)
    for k in range(first * _LANES, last * _LANES, _LANES):
        total = splat(0.0, _LANES)
        for block in range(blocks):
            total += load(block_sums + block * width + k, _LANES, width - k)
        store(bias_grad + k, total, width - k)


def backward(
    weight_grad: Tensor,
    bias_grad: Tensor | None,
    grad: Tensor,
    relu_output: Tensor | None,
    x: Tensor,
    weight: Tensor,
    needs_input_grad: bool,
) -> Tensor | None:
    """With `g` as `grad` masked by `relu_output > 0`: `g @ weight`, `g.T @ x` and `g.sum(0)`."""
    (rows, width), masked = grad.shape, grad
    if relu_output is not None:
        masked = empty(rows, width, dtype=grad.dtype)
    if relu_output is not None or bias_grad is not None:
        outputs = masked, bias_grad, scratch(-(-rows // _BLOCK_ROWS) * width)
        inputs = grad, _NO_RELU if relu_output is None else relu_output
        _mask_and_sum(grad.numel() // 4, *outputs, *inputs, rows, width)
    # On a CPU, torch has no product of bf16 matrices with an fp32 result.
    _convert(weight.numel() // 8, weight_grad, _matmul(masked.T, x), weight.numel())
    return _matmul(masked, weight) if needs_input_grad else None
