"""The model after the lookup, in stock PyTorch. Every peer with tables shares it."""

import copy
import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from dlrm.model import DLRMNetwork, Features, History, Linear, Model
from dlrm.model.attention import SHARPNESS
from dlrm.model.ensemble import Ensemble
from dlrm.model.fused import FusedModule


class OwnNetwork(nn.Module):
    """A copy of a user's network, called like `Network`. Any fused block in it runs plain torch."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.names = [sequence.name for sequence in model.shape.sequences]
        self.network = copy.deepcopy(model.network)
        for parameter in self.parameters():
            parameter.data = parameter.detach().clone()  # Ours are views of one vector.
        for module in self.modules():
            if isinstance(module, FusedModule):
                module.kernels = "reference"

    def forward(self, dense: Tensor, bags: Tensor, *histories: Tensor) -> Tensor:
        sequences = dict(
            zip(self.names, map(History, histories[::2], histories[1::2]), strict=True)
        )
        return self.network(Features(dense, bags, sequences=sequences)).squeeze(1).float()


class _Attention(nn.Module):
    def __init__(self, length: int) -> None:
        super().__init__()
        self.positions = nn.Parameter(torch.zeros(length))

    def forward(self, query: Tensor, keys: Tensor, mask: Tensor) -> Tensor:
        # On a CPU this beats `bmm` and `scaled_dot_product_attention` under autocast.
        scores = SHARPNESS * ((query * keys).sum(2) + self.positions)
        shares = scores.masked_fill(~mask, -1e30).softmax(1) * mask
        return (shares[:, :, None] * keys).sum(1, keepdim=True) * math.sqrt(keys.shape[1])


class Network(nn.Module):
    """Dense values [samples, dense] and bags [samples, tables, dim] -> logits, as `Model`'s.

    Each history follows, as its vectors and its mask.
    It has the layers of `model` under the same names, so that it can take the same weights.
    """

    def __init__(self, model: Model, device: torch.device, member: nn.Module | None = None) -> None:
        super().__init__()
        ours, self.settings = member or model.network, model.config.model
        assert isinstance(ours, DLRMNetwork)
        self.is_dot = self.settings.interaction_for(len(model.shape.tables)) == "dot"
        self.bottom, self.interaction, self.top = map(
            _stock_layers, (ours.bottom, ours.interaction, ours.top)
        )
        self.candidates = list(ours.candidates.values())
        self.attention = nn.ModuleList(_Attention(own.length) for own in model.shape.sequences)
        self.first_order, self.wide, self.match = (
            None if layer is None else nn.Linear(layer.inputs, layer.outputs, bias=False)
            for layer in (ours.first_order, ours.wide, ours.match)
        )
        vectors = len(model.shape.tables) + len(self.candidates) + 1
        left, right = torch.tril_indices(vectors, vectors, self.settings.itself - 1)
        self.pairs = (left * vectors + right).to(device)  # As a buffer, DDP would broadcast it.
        self.to(device)

    def forward(self, dense: Tensor, bags: Tensor, *histories: Tensor) -> Tensor:
        attended, matches = [], []
        for layer, table, keys, mask in zip(
            self.attention, self.candidates, histories[::2], histories[1::2], strict=True
        ):
            query = bags[:, table, None]
            attended.append(layer(query, keys, mask))
            matches.append((query * attended[-1]).sum(2))
        bags = torch.cat([bags, *attended], 1) if attended else bags
        if not dense.shape[1]:
            dense = functional.pad(dense, (0, 1), value=1)
        bottom = self._mlp(self.bottom, dense).relu_()
        vectors = torch.cat([bottom[:, None], bags.to(bottom.dtype)], 1)
        if self.is_dot:
            products = torch.bmm(vectors, vectors.mT).flatten(1)
            x = torch.cat([bottom, products.gather(1, self.pairs.expand(len(bottom), -1))], 1)
        else:
            x = x0 = vectors.flatten(1)
            layers = list(self.interaction.values())
            for down, up in zip(layers[::2], layers[1::2], strict=True):
                x = torch.addcmul(x, x0, up(down(x)))
        logits = self._mlp(self.top, x)
        if self.first_order is not None:
            logits = logits + self.first_order(bags.flatten(1))
        if self.wide is not None:
            logits = logits + self.wide(dense[:, -self.wide.in_features :])
        if self.match is not None:
            logits = logits + self.match(SHARPNESS * torch.cat(matches, 1))
        return logits.squeeze(1).float()

    def _mlp(self, layers: nn.ModuleDict, x: Tensor) -> Tensor:
        *hidden, last = layers.values()
        for layer in hidden:
            x = layer(x).relu_()
            if self.settings.dropout:
                x = functional.dropout(x, self.settings.dropout, self.training)
        return last(x)


class EnsembleNetwork(Network):
    """The members' mean logits [samples], or in training all: [samples, members]."""

    def __init__(self, model: Model, device: torch.device) -> None:
        super().__init__(model, device)
        assert isinstance(model.network, Ensemble)
        self.others = []
        for name in model.network.names:
            self.others.append(Network(model, device, model.network.get_submodule(name)))
            self.add_module(name, self.others[-1])

    def forward(self, dense: Tensor, bags: Tensor, *histories: Tensor) -> Tensor:
        members, dim = 1 + len(self.others), self.settings.dim
        split = (t.split(dim, 2) if t.dim() == 3 else [t] * members for t in (bags, *histories))
        first, *rest = zip(*split, strict=True)
        others = [member(dense, *parts) for member, parts in zip(self.others, rest, strict=True)]
        each = torch.stack([super().forward(dense, *first), *others], 1)
        return each if self.training else each.mean(1)


def stock_network(model: Model, device: torch.device) -> nn.Module:
    if model.config.model.network is not None:
        return OwnNetwork(model)
    return (EnsembleNetwork if isinstance(model.network, Ensemble) else Network)(model, device)


def _stock_layers(block: nn.Module) -> nn.ModuleDict:
    return nn.ModuleDict(
        {
            name: nn.Linear(layer.inputs, layer.outputs, layer.bias is not None)
            for name, layer in block.named_children()
            if isinstance(layer, Linear)
        }
    )
