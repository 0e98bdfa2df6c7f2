# mypy: allow-untyped-defs, allow-incomplete-defs
"""Fully connected layers: cuBLAS for the products, and Triton for the passes between them."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from dlrm.kernels.gpu.launch import TILE, block_indices, launch, row_major, tile_shape
from dlrm.kernels.gpu.padding import cast_and_pad, pad

_MAX_SPLITS = 512
"""The bias gradient is reduced in two stages, over at most this many splits of the batch."""


def cast_parameters(
    weight: Tensor, bias: Tensor | None, dtype: torch.dtype
) -> tuple[Tensor, Tensor | None]:
    return cast_and_pad(weight, bias, dtype)


def linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, relu: bool, keep_nan: bool = True
) -> Tensor:
    x = pad(x)
    weight, bias = cast_and_pad(weight, bias, x.dtype)
    if relu and not keep_nan and bias is not None and x.numel():
        # cuBLASLt adds the bias and applies ReLU before it writes, and may turn NaN into 0.
        return torch._addmm_activation(bias, x, weight.T)
    y = torch.nn.functional.linear(x, weight, bias)
    return y.relu_() if relu else y


def linear_backward(
    grad: Tensor,
    x: Tensor,
    weight: Tensor,
    relu_output: Tensor | None,
    weight_grad: Tensor,
    bias_grad: Tensor | None,
    needs_input_grad: bool,
) -> Tensor | None:
    if relu_output is not None:
        grad = _relu_backward(row_major(grad), row_major(relu_output), bias_grad)
    elif bias_grad is not None:
        torch.sum(grad, 0, dtype=torch.float32, out=bias_grad)

    inputs, x = x.shape[1], pad(x)
    if x.shape[1] == inputs:
        _mm_fp32(grad.T, x, weight_grad)
    else:
        padded_grad = weight_grad.new_empty(len(weight), x.shape[1])
        _mm_fp32(grad.T, x, padded_grad)
        weight_grad.copy_(padded_grad[:, :inputs])
    if not needs_input_grad:
        return None
    return (grad @ cast_and_pad(weight, None, grad.dtype)[0])[:, :inputs]


def _mm_fp32(left: Tensor, right: Tensor, out: Tensor) -> None:
    # Only cuBLAS takes bf16 in and gives fp32 out, which the interpreter's CPU tensors lack.
    if left.dtype == torch.float32 or left.is_cpu or not left.numel():
        torch.mm(left.float(), right.float(), out=out)
    else:
        torch.mm(left, right, out_dtype=torch.float32, out=out)


def _relu_backward(grad: Tensor, output: Tensor, bias_grad: Tensor | None) -> Tensor:
    """The gradient before ReLU. The same pass over it gives the bias gradient."""
    samples, width = grad.shape
    tile_rows, columns = tile_shape(width, max_columns=128, size=4 * TILE)
    splits = min(triton.cdiv(samples, tile_rows), _MAX_SPLITS)
    masked = grad.new_empty(samples, width)
    partial_sums = grad.new_empty((splits, width), dtype=torch.float32)
    inputs = grad, grad.stride(0), output, output.stride(0), samples
    grid = splits, triton.cdiv(width, columns)
    launch(_mask_gradient, grid, masked, partial_sums, *inputs, width, tile_rows, columns)
    if bias_grad is not None:
        torch.sum(partial_sums, 0, out=bias_grad)
    return masked


@triton.jit
def _mask_gradient(
    masked, partial_sums, grad, grad_stride, output, output_stride, samples,
    WIDTH: tl.constexpr, SAMPLES: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    total = tl.full((SAMPLES, COLUMNS), 0, tl.float32)
    tile = tl.program_id(0)
    while tile * SAMPLES < samples:
        sample = block_indices(tile, SAMPLES)[:, None]
        mask = (sample < samples) & (column < WIDTH)
        active = tl.load(output + sample * output_stride + column, mask, 0.0).to(tl.float32) > 0
        values = tl.load(grad + sample * grad_stride + column, mask, 0.0).to(tl.float32)
        values = tl.where(active, values, 0.0)
        tl.store(masked + sample * WIDTH + column, values, mask)
        total += values
        tile += tl.num_programs(0)
    split = tl.program_id(0).to(tl.int64)
    tl.store(
        partial_sums + split * WIDTH + column, tl.sum(total, 0, keep_dims=True), column < WIDTH
    )
