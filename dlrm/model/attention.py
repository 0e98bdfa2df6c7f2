"""Attention over a history, with the candidate as the query (after Zhou and others, 2018)."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from dlrm.kernels import Kernels
from dlrm.model.boundary import History
from dlrm.model.fused import FusedModule, refuse_double_backward
from dlrm.model.segments import grad_buffer

SHARPNESS = 4.0
"""Rows start near 0. At this scale, one pass over a log is enough to tell positions apart."""


class Attention(FusedModule):
    """A candidate [samples, dim] and its history -> [samples, dim]. An empty history gives 0.

    `sqrt(length) * Σ share * vector`, where the shares are the softmax of
    `SHARPNESS * (candidate · vector + positions)`. With that factor, an even mix of unrelated rows
    is as large as one row.

    | Parameter | Shape    | Start |
    | positions | [length] | 0     |
    """

    def __init__(self, length: int) -> None:
        super().__init__()
        self.positions = nn.Parameter(torch.zeros(length))

    def forward(self, candidate: Tensor, history: History) -> Tensor:
        (vectors, mask), length = history, len(self.positions)
        if (
            vectors.shape != (candidate.shape[0], length, candidate.shape[1])
            or mask.shape != vectors.shape[:2]
        ):
            raise ValueError(
                f"Attention({length}) got a candidate of {list(candidate.shape)}, vectors of "
                f"{list(vectors.shape)} and a mask of {list(mask.shape)}"
            )
        arguments = candidate.to(vectors.dtype), vectors, self.positions, mask.bool()
        if torch.is_grad_enabled():
            mixed = _AttendFunction.apply(*arguments, self.kernel_set(vectors))
        else:
            mixed, _ = self.kernel_set(vectors).attend(*arguments, SHARPNESS)
        return mixed * math.sqrt(length)


class _AttendFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, query: Tensor, keys: Tensor, bias: Tensor, mask: Tensor, kernels: Kernels
    ) -> Tensor:
        out, shares = kernels.attend(query, keys, bias, mask, SHARPNESS)
        ctx.save_for_backward(query, keys, shares)
        ctx.kernels = kernels
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        refuse_double_backward()
        _, keys, _ = saved = ctx.saved_tensors
        buffer = grad_buffer(ctx.next_functions[1], keys.shape)
        query, keys, biases = ctx.kernels.attend_backward(grad, *saved, SHARPNESS, buffer)
        return query, keys, biases.sum(0), None, None
