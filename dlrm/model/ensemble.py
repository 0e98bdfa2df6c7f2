"""Several copies of the built-in network, which train apart and are averaged."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from dlrm.model.boundary import Features, ModelSpec
from dlrm.model.dlrm import DLRMNetwork


class Ensemble(DLRMNetwork):
    """Features -> the members' mean logits, or in training all: [samples, members, outputs].

    A table row holds each member's vector side by side, so one lookup serves them all. The first
    member's layers have the usual names, and the others' are under `member2` and so on.
    """

    replayable = True

    def __init__(self, spec: ModelSpec, members: int, **options: Any) -> None:
        own = replace(spec, dim=spec.dim // members)
        super().__init__(own, **options)
        self.names = [f"member{number}" for number in range(2, members + 1)]
        for number, name in enumerate(self.names, 1):
            self.add_module(
                name, DLRMNetwork(replace(own, seed=own.seed + (number << 32)), **options)
            )

    def forward(self, features: Features) -> Tensor:
        members: list[Callable[[Features], Tensor]] = [
            super().forward,
            *map(self.get_submodule, self.names),
        ]
        parts = features.pooled.chunk(len(members), 2)
        histories = {
            name: h.vectors.chunk(len(members), 2) for name, h in features.sequences.items()
        }
        logits = []
        for number, (member, pooled) in enumerate(zip(members, parts, strict=True)):
            seed = features.dropout_seed and features.dropout_seed.derive(str(number))
            sequences = {
                name: history._replace(vectors=histories[name][number])
                for name, history in features.sequences.items()
            }
            logits.append(member(Features(features.dense, pooled.contiguous(), seed, sequences)))
        each = torch.stack(logits, 1)
        return each if self.training else each.mean(1)
