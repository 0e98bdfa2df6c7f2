"""Takes tensors apart, such that a part's gradient may be written straight into the whole's.

A history is most of a matrix's sums, and the copy that would join its gradient to the others
takes as long as computing that gradient.
"""

from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor
from torch.autograd.graph import Node

from dlrm.kernels.allocation import uninitialized


def split_rows(whole: Tensor, sizes: Sequence[int]) -> Sequence[Tensor]:
    if len(sizes) < 2:
        return [whole] * len(sizes)
    if not whole.requires_grad or torch.compiler.is_compiling():
        return whole.split(list(sizes))
    return cast("Sequence[Tensor]", _Split.apply(whole, sizes))


def pick_rows(pooled: Tensor, tables: Sequence[int]) -> Sequence[Tensor]:
    """`pooled`, and then some tables' rows. Indexing would give each a gradient of all tables."""
    if not pooled.requires_grad or torch.compiler.is_compiling():
        return _picked(pooled, tables)
    return cast("Sequence[Tensor]", _Pick.apply(pooled, tables))


def _picked(pooled: Tensor, tables: Sequence[int]) -> tuple[Tensor, ...]:
    rows = (pooled[:, table].clone(memory_format=torch.contiguous_format) for table in tables)
    return pooled, *rows


def grad_buffer(edge: tuple[Node | None, int], shape: torch.Size) -> Tensor | None:
    """Where to write the gradient for one of `ctx.next_functions`, if that leads to a segment."""
    node, number = edge
    if node is not None and node.name() in ("ViewBackward0", "ExpandBackward0"):
        return grad_buffer(node.next_functions[0], shape)
    joined = getattr(node, "joined_gradient", None)
    return None if joined is None else joined.lend(number, shape)


class _JoinedGradient:
    def __init__(self, whole: Tensor, sizes: Sequence[int]) -> None:
        self._sizes, self._like = list(sizes), (whole.shape, whole.dtype, whole.device)
        self._width = whole.shape[1]
        self._whole: Tensor | None = None
        self._lent: set[int] = set()

    def lend(self, number: int, shape: torch.Size) -> Tensor | None:
        """A segment's rows, to the first that asks. Whoever else reads it brings its own, as does
        one that reads it expanded to more values."""
        if number in self._lent or shape.numel() != self._sizes[number] * self._width:
            return None
        self._lent.add(number)
        if self._whole is None:
            self._whole = uninitialized(*self._like)
        return self._whole.split(self._sizes)[number].view(shape)

    def join(self, grads: Sequence[Tensor]) -> Tensor:
        whole, lent = self._whole, self._lent
        self._whole, self._lent = None, set()
        parts = () if whole is None else whole.split(self._sizes)
        # A segment with a second reader comes back as a sum, in other memory.
        if whole is None or any(grads[n].data_ptr() != parts[n].data_ptr() for n in lent):
            return torch.cat(list(grads))
        for number in set(range(len(parts))) - lent:
            parts[number].copy_(grads[number])
        return whole.detach()  # Autograd would copy a tensor that has views.


class _Split(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, whole: Tensor, sizes: Sequence[int]) -> tuple[Tensor, ...]:
        ctx.joined_gradient = _JoinedGradient(whole, sizes)
        return whole.split(list(sizes))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None]:
        return ctx.joined_gradient.join(grads), None


class _Pick(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, pooled: Tensor, tables: Sequence[int]) -> tuple[Tensor, ...]:
        ctx.tables = tables
        return _picked(pooled, tables)

    @staticmethod
    def backward(ctx: Any, grad: Tensor, *row_grads: Tensor) -> tuple[Tensor, None]:
        buffer = grad_buffer(ctx.next_functions[0], grad.shape)
        total = (grad.new_empty(grad.shape) if buffer is None else buffer).copy_(grad)
        for table, row_grad in zip(ctx.tables, row_grads, strict=True):
            total[:, table].add_(row_grad)
        return total, None
