"""A network's trained parameters as one flat vector, and their gradients as another."""

import itertools

import torch
from torch import Tensor, nn

from dlrm.model import Linear

_ALIGNMENT = 16
"""Each parameter starts on a cache line."""


class FlatParameters:
    """Makes each parameter that needs a gradient a view of `weights`. Frozen ones stay outside."""

    def __init__(self, network: nn.Module, device: torch.device) -> None:
        trained = {n.replace(".", "/"): p for n, p in network.named_parameters() if p.requires_grad}
        self.names, self.parameters = list(trained), list(trained.values())
        self.sizes = [p.numel() + -p.numel() % _ALIGNMENT for p in self.parameters]
        size = sum(self.sizes)
        self.weights = torch.zeros(size, dtype=torch.float32, device=device)
        self.grad_bucket = self.weights.new_zeros(size + len(trained) + 1)
        """All-reduced in one piece: the gradient, who used each parameter, and the loss."""
        self.gradient, self.users = self.grad_bucket[:size], self.grad_bucket[size:-1]
        self.loss = self.grad_bucket[-1]
        for parameter, view in zip(self.parameters, self.views(self.weights), strict=True):
            parameter.data = view.copy_(parameter.detach())
        self._grad_views = self.views(self.gradient)
        self._lent = {
            id(parameter): view
            for parameter, view in zip(self.parameters, self._grad_views, strict=True)
            if not parameter._backward_hooks  # A hook must see the whole gradient.
        }
        self._grad_buffers: dict[int, Tensor] = {}
        for layer in network.modules():
            if isinstance(layer, Linear):
                layer.grad_buffers = self._grad_buffers

    def views(self, flat: Tensor) -> list[Tensor]:
        """Each parameter's part of a vector that is laid out like `weights`."""
        starts = itertools.accumulate(self.sizes, initial=0)
        return [
            flat[start : start + parameter.numel()].view(parameter.shape)
            for start, parameter in zip(starts, self.parameters, strict=False)
        ]

    def backward(self, loss: Tensor) -> bool:
        """Fills the bucket from this device's `loss`. Tells whether every parameter had a part."""
        self._grad_buffers.update(self._lent)
        loss.backward()
        written = self._lent.keys() - self._grad_buffers.keys()
        self._grad_buffers.clear()
        self.loss.copy_(loss.detach())
        self.users.fill_(1)
        all_used = True
        for i, (parameter, view) in enumerate(zip(self.parameters, self._grad_views, strict=True)):
            if (grad := parameter.grad) is not None:
                (view.add_ if id(parameter) in written else view.copy_)(grad.to_dense())
                parameter.grad = None
            elif id(parameter) not in written:
                all_used = False
                view.zero_()
                self.users[i].zero_()
        return all_used
