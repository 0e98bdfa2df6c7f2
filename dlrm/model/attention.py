"""Attention over a history, with the candidate as the query."""

import torch
from torch import Tensor, nn

from dlrm.model.boundary import History
from dlrm.model.fused import FusedModule
from dlrm.model.mlp import Linear


class Attention(FusedModule):
    """A candidate [samples, dim] and its history -> [samples, dim]."""

    def __init__(self, dim: int, length: int) -> None:
        super().__init__()
        self.query = Linear(dim, dim)
        self.positions = nn.Parameter(torch.zeros(length))

    def forward(self, candidate: Tensor, history: History) -> Tensor:
        vectors, mask = history
        scores = (vectors @ self.query(candidate.contiguous())[:, :, None])[
            :, :, 0
        ] + self.positions
        shares = scores.masked_fill(~mask, -1e30).softmax(1) * mask
        return (shares[:, None] @ vectors)[:, 0]
