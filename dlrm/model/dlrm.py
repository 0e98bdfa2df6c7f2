"""The built-in network: a bottom MLP, an interaction and a top MLP."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from dlrm.config import ModelConfig
from dlrm.model.attention import SHARPNESS, Attention
from dlrm.model.boundary import Features, ModelSpec
from dlrm.model.experts import Experts
from dlrm.model.init import initialize_linears
from dlrm.model.interactions import Cat, Cross, Dot
from dlrm.model.mlp import MLP, Linear
from dlrm.model.segments import pick_rows


class DLRMNetwork(nn.Module):
    """Features -> logits [samples, outputs]. The options are keys of the config's `model`.

    Each history is attended against its candidate, and then counts as one more pooled row. Its
    product with the candidate also reaches the logits, through `match`.

    With `first_order`, a `Linear` from the flattened pooled rows adds its output to the top's.
    So does `wide`, from the last `wide_inputs` dense values.
    """

    replayable = True

    def __init__(self, spec: ModelSpec, **options: Any) -> None:
        super().__init__()
        config, tables, dim = ModelConfig(**options), len(spec.tables), spec.dim
        # With no dense values the bottom is one learned vector, so `dot` still sees a lone table.
        bottom = [spec.dense, *config.bottom] if spec.dense else [1]
        self.bottom = MLP([*bottom, dim], config.dropout)
        self.candidates = {own.name: spec.tables.index(own.table) for own in spec.sequences}
        self.attention = nn.ModuleList(Attention(own.length) for own in spec.sequences)
        interaction, tables = config.interaction_for(tables), tables + len(spec.sequences)
        self.interaction: Dot | Cat
        match interaction:
            case "dot":
                self.interaction = Dot(tables, dim, config.itself)
            case "cat":
                self.interaction = Cat(tables, dim)
            case "cross":
                self.interaction = Cross(tables, dim, config.cross_layers, config.cross_rank)
        top = [self.interaction.outputs, *config.top]
        self.top: MLP | Experts
        if config.experts > 1 and config.top:
            self.top = Experts(top, spec.outputs, config.experts, config.dropout)
        else:
            self.top = MLP([*top, spec.outputs], config.dropout, logits=True)
        self.first_order = None
        if config.first_order and tables:
            self.first_order = Linear(tables * dim, spec.outputs, bias=False, fp32=True)

        initialize_linears(self, config.init, spec.seed)
        self.wide = None
        if inputs := min(config.wide_inputs or 0, spec.dense):
            self.wide = Linear(inputs, spec.outputs, bias=False, fp32=True)
            nn.init.zeros_(self.wide.weight)
        self.match = None
        if spec.sequences:
            self.match = Linear(len(spec.sequences), spec.outputs, bias=False, fp32=True)
            nn.init.ones_(self.match.weight)
        if config.init == "base_rate":
            heads = self.top.heads if isinstance(self.top, Experts) else [self.top]
            starts = torch.tensor(spec.label_means).logit(eps=1e-6).expand(spec.outputs)
            for head, start in zip(heads, starts.chunk(len(heads)), strict=True):
                *_, logit_bias = head.parameters()
                logit_bias.detach().copy_(start)

    def forward(self, features: Features) -> Tensor:
        dense, pooled, seed = features.dense, features.pooled, features.dropout_seed
        if not dense.shape[1]:
            dense = functional.pad(dense, (0, 1), value=1)
        if self.match is not None:
            pooled, matches = self._with_histories(features)
        logits = self.top(self.interaction(self.bottom(dense, seed), pooled), seed)
        if self.first_order is not None:
            logits = logits + self.first_order(pooled.flatten(1))
        if self.wide is not None:
            logits = logits + self.wide(dense[:, -self.wide.inputs :].contiguous())
        return logits if self.match is None else logits + self.match(matches)

    def _with_histories(self, features: Features) -> tuple[Tensor, Tensor]:
        """The pooled rows then the attended histories, and their products with the candidates."""
        pooled, *candidates = pick_rows(features.pooled, list(self.candidates.values()))
        attended, matches = [], []
        for attention, name, candidate in zip(
            self.attention, self.candidates, candidates, strict=True
        ):
            mix = attention(candidate, features.sequences[name])
            attended.append(mix[:, None])
            matches.append((candidate * mix).sum(1, dtype=torch.float32))
        return torch.cat([pooled, *attended], 1), SHARPNESS * torch.stack(matches, 1)
