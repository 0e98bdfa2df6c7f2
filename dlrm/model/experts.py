"""A gated mixture of experts, as the top of a network with several labels (Ma and others, 2018)."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from dlrm.model.dropout import DropoutSeed, dropout
from dlrm.model.fused import FusedModule
from dlrm.model.mlp import MLP, Linear


class Experts(FusedModule):
    """[samples, widths[0]] -> logits [samples, outputs].

    Each expert is a layer to `widths[1]`, and `shared` holds them side by side. Each output has a
    softmax gate that mixes them, and a head of its own through the other widths.
    """

    def __init__(self, widths: Sequence[int], outputs: int, experts: int, dropout: float) -> None:
        super().__init__()
        inputs, width, *rest = widths
        self.experts, self.dropout = experts, dropout
        self.shared = Linear(inputs, experts * width, relu=True)
        self.gates = Linear(inputs, outputs * experts)
        self.heads = nn.ModuleList(
            MLP([width, *rest, 1], dropout, logits=True) for _ in range(outputs)
        )

    def forward(self, x: Tensor, seed: DropoutSeed | None = None) -> Tensor:
        shared = self.shared(x)
        if self.dropout and self.training:
            seed = seed or DropoutSeed(torch.randint(2**32, (), device=x.device))
            shared = dropout(shared, self.dropout, seed.derive("shared"), self.kernel_set(x))
        shares = self.gates(x).unflatten(1, (-1, self.experts)).softmax(2).to(shared.dtype)
        mixed = shares @ shared.unflatten(1, (self.experts, -1))
        inputs = mixed.movedim(1, 0).contiguous().unbind()
        logits = [
            head(own, seed and seed.derive(f"head{number}"))
            for number, (head, own) in enumerate(zip(self.heads, inputs, strict=True))
        ]
        return torch.cat(logits, 1)
