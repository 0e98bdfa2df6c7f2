"""Networks such as a user would write."""

import torch
from torch import nn

from dlrm.model import MLP, Linear


class Awkward(nn.Module):
    """Has everything that a trainer made for one fixed model gets wrong."""

    def __init__(self, spec, dropout=0.0):
        super().__init__()
        self.dense = nn.Linear(spec.dense, spec.dim)
        # A bias on the keys has no gradient but rounding noise, which AdamW would magnify.
        self.attention = nn.MultiheadAttention(spec.dim, 2, bias=False, batch_first=True)
        self.norm = nn.LayerNorm(spec.dim)
        self.twice = nn.Linear(spec.dim, spec.dim)
        self.fused_twice = Linear(spec.dim, spec.dim, relu=True)
        self.alias = self.twice
        self.skipped = nn.Linear(spec.dim, spec.dim)
        self.on_odd_steps = nn.Linear(spec.dim, spec.dim)
        self.dropout = nn.Dropout(dropout)
        self.head = nn.Linear(spec.dim, spec.outputs)
        self.frozen = nn.Parameter(torch.rand(spec.dim) + 0.5, requires_grad=False)
        self.temperature = nn.Parameter(torch.tensor(1.0))
        self.register_buffer("mean", torch.zeros(spec.dense))
        self.register_buffer("steps", torch.tensor(0))
        vectors = len(spec.tables) + 1
        self.register_buffer("mask", torch.full((vectors, vectors), -torch.inf).triu(2))

    def forward(self, features):
        x = torch.cat([self.dense(features.dense - self.mean)[:, None], features.pooled], 1)
        attended = self.attention(x, x, x, attn_mask=self.mask, need_weights=False)[0]
        x = self.fused_twice(self.fused_twice(self.norm(x + attended))).mean(1)
        x = self.alias(self.dropout(self.twice(x).tanh())) * self.frozen
        if self.training:
            self.mean = 0.9 * self.mean + 0.1 * features.dense.mean(0)
            self.steps += 1
            if self.steps % 2:
                x = x + self.on_odd_steps(x)
        return self.head(x.view(x.shape[0], -1)) * self.temperature


class Normalized(nn.Module):
    def __init__(self, spec, hidden=8):
        super().__init__()
        inputs = spec.dense + len(spec.tables) * spec.dim
        self.layers = nn.Sequential(
            nn.Linear(inputs, hidden), nn.BatchNorm1d(hidden), nn.ReLU(), nn.Dropout(0.1)
        )
        self.top = MLP([hidden, 4, spec.outputs], dropout=0.1, logits=True)

    def forward(self, features):
        return self.top(self.layers(torch.cat([features.dense, features.pooled.flatten(1)], 1)))


class Replayed(Normalized):
    replayable = True
    calls = 0

    def forward(self, features):
        Replayed.calls += 1
        return super().forward(features) + 0.1 * torch.rand(features.dense.shape[0], 1)


class Inheriting(Replayed):
    pass


class Flat(Normalized):
    def forward(self, features):
        return super().forward(features)[:, 0]


class Branching(Normalized):
    def forward(self, features):
        logits = super().forward(features)
        return logits if logits.mean().item() > 0 else logits / 2
