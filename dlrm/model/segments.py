"""`Tensor.split` by rows, where a segment's gradient may be written straight into the whole's.

A history is most of a matrix's sums, and the copy that would join its gradient to the others
takes as long as computing that gradient.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch import Tensor

GradBuffer = Callable[[], Tensor | None]
"""Called in a backward pass: where to write a tensor's gradient, or None for any new memory."""


def split_rows(whole: Tensor, sizes: Sequence[int]) -> Sequence[Tensor]:
    """Each segment has a `grad_buffer`, if `whole` needs a gradient."""
    if len(sizes) < 2:
        return [whole] * len(sizes)
    if not whole.requires_grad or torch.compiler.is_exporting():
        return whole.split(list(sizes))
    gradient = _JoinedGradient(whole, sizes)
    segments = _Split.apply(whole, gradient)
    for number, segment in enumerate(segments):
        vars(segment)["grad_buffer"] = functools.partial(gradient.lend, number)
    return cast("Sequence[Tensor]", segments)


def grad_buffer(tensor: Tensor) -> GradBuffer:
    return cast(GradBuffer, vars(tensor).get("grad_buffer", lambda: None))


def viewed(segment: Tensor, *shape: int) -> Tensor:
    """`segment.view(shape)`, which keeps its `grad_buffer`."""
    view = segment.view(shape)
    vars(view).update(vars(segment))
    return view


class _JoinedGradient:
    def __init__(self, whole: Tensor, sizes: Sequence[int]) -> None:
        self.sizes, self._like = list(sizes), (whole.shape, whole.dtype, whole.device)
        self._whole: Tensor | None = None
        self._lent: set[int] = set()

    def lend(self, number: int) -> Tensor | None:
        """A segment's rows, to the first that asks. Whoever else reads it brings its own."""
        if number in self._lent:
            return None
        self._lent.add(number)
        if self._whole is None:
            shape, dtype, device = self._like
            self._whole = torch.empty(shape, dtype=dtype, device=device)
        return self._whole.split(self.sizes)[number]

    def join(self, grads: Sequence[Tensor]) -> Tensor:
        whole, lent = self._whole, self._lent
        self._whole, self._lent = None, set()
        parts = () if whole is None else whole.split(self.sizes)
        # A segment with a second reader comes back as a sum, in other memory.
        if whole is None or any(grads[n].data_ptr() != parts[n].data_ptr() for n in lent):
            return torch.cat(list(grads))
        for number in set(range(len(parts))) - lent:
            parts[number].copy_(grads[number])
        return whole.detach()  # Autograd would copy a tensor that has views.


class _Split(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, whole: Tensor, gradient: _JoinedGradient) -> tuple[Tensor, ...]:
        ctx.gradient = gradient
        return whole.split(gradient.sizes)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None]:
        return ctx.gradient.join(grads), None
