"""A model's trained dense parameters as one flat vector, and their gradients as another."""

import functools
import itertools
from collections.abc import Callable
from contextlib import ExitStack

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from dlrm.model import Linear, Model
from dlrm.parallel.world import Action

_ALIGNMENT = 16
"""Each parameter starts on a cache line."""
_PIECE_VALUES = 1 << 20
"""The least that is all-reduced by itself: each piece costs a collective and a graph segment."""


class FlatParameters:
    """Makes each parameter that needs a gradient a view of `weights`. Frozen ones stay outside."""

    def __init__(self, model: Model, device: torch.device) -> None:
        trained = {name: p for name, p in model.dense_parameters().items() if p.requires_grad}
        self.names, self.parameters = list(trained), list(trained.values())
        self.sizes = [p.numel() + -p.numel() % _ALIGNMENT for p in self.parameters]
        size, head = sum(self.sizes), (len(trained) // _ALIGNMENT + 1) * _ALIGNMENT
        self.weights = torch.zeros(size, dtype=torch.float32, device=device)
        self.grad_bucket = self.weights.new_zeros(head + size)
        """All that is all-reduced: the loss, who used each parameter, and the gradient."""
        self.loss, self.users = self.grad_bucket[0], self.grad_bucket[1 : 1 + len(trained)]
        self.gradient = self.grad_bucket[head:]
        for parameter, view in zip(self.parameters, self.views(self.weights), strict=True):
            parameter.data = view.copy_(parameter.detach())
        self._grad_views = self.views(self.gradient)
        self._lent = {
            id(parameter): view
            for parameter, view in zip(self.parameters, self._grad_views, strict=True)
            if not parameter._backward_hooks  # A hook must see the whole gradient.
        }
        self._grad_buffers: dict[int, Tensor] = {}
        for layer in model.modules():
            if isinstance(layer, Linear):
                layer.grad_buffers, layer.guarded = self._grad_buffers, True

        self._pieces: list[tuple[range, Tensor]] = []
        """Runs of parameters with their part of the bucket, the last layers' first."""
        starts, stop = list(itertools.accumulate(self.sizes, initial=head)), len(trained)
        for first in range(stop - 1, 0, -1):
            if starts[stop] - starts[first] >= _PIECE_VALUES:
                piece = self.grad_bucket[starts[first] : starts[stop]]
                self._pieces.append((range(first, stop), piece))
                stop = first
        self._pieces.append((range(stop), self.grad_bucket[: starts[stop]]))

    def views(self, flat: Tensor) -> list[Tensor]:
        """Each parameter's part of a vector that is laid out like `weights`."""
        starts = itertools.accumulate(self.sizes, initial=0)
        return [
            flat[start : start + parameter.numel()].view(parameter.shape)
            for start, parameter in zip(starts, self.parameters, strict=False)
        ]

    def backward(self, loss: Tensor, all_reduce: Callable[[Tensor], Action] | None = None) -> bool:
        """Fills the bucket from this device's `loss`. Tells whether every parameter had a part.

        `all_reduce` starts a sum over the devices, and returns what waits for it. Each piece goes
        once its gradients are final and those before it have gone, so all devices keep one order.
        """
        self._grad_buffers.update(self._lent)
        self.loss.copy_(loss.detach())
        self.users.fill_(1)
        pieces, final, used, waits = self._pieces[::-1], set[int](), [], []

        def send_piece() -> None:
            numbers, piece = pieces.pop()
            used.extend([self._collect(number) for number in numbers])
            if all_reduce:
                waits.append(all_reduce(piece))

        def on_final(number: int, *_: object) -> None:
            final.add(number)
            while len(pieces) > 1 and final.issuperset(pieces[-1][0]):
                send_piece()

        with ExitStack() as stack:
            if all_reduce and len(pieces) > 1:
                # Only the thread that began a graph's segment may end it.
                stack.enter_context(torch.autograd.set_multithreading_enabled(False))
                for number in range(len(pieces[0][0]), len(self.parameters)):
                    node = get_gradient_edge(self.parameters[number]).node
                    stack.enter_context(node.register_hook(functools.partial(on_final, number)))
            loss.backward()
        while pieces:
            send_piece()
        self._grad_buffers.clear()
        for wait in waits:
            wait()
        return all(used)

    def _collect(self, number: int) -> bool:
        """Completes a parameter's gradient in the bucket, and tells whether it has one."""
        parameter, view = self.parameters[number], self._grad_views[number]
        written = id(parameter) in self._lent and id(parameter) not in self._grad_buffers
        if (grad := parameter.grad) is not None:
            (view.add_ if written else view.copy_)(grad.to_dense())
            parameter.grad = None
        elif not written:
            view.zero_()
            self.users[number].zero_()
        return written or grad is not None
