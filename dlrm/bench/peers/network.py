"""The model after the lookup, in stock PyTorch. Every peer with tables shares it."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from dlrm.model import DLRM, Linear


class Network(nn.Module):
    """Dense values [samples, dense] and bags [samples, tables, dim] -> logits [samples].

    It has the layers of `model` under the same names, so that it can take the same weights.
    """

    def __init__(self, model: DLRM, device: torch.device) -> None:
        super().__init__()
        self.settings = model.config.model
        self.bottom, self.interaction, self.top = map(
            _stock_layers, (model.bottom, model.interaction, model.top)
        )
        if model.first_order is not None:
            self.first_order = nn.Linear(model.first_order.inputs, 1, bias=False)
        vectors = len(model.shape.tables) + 1
        left, right = torch.tril_indices(vectors, vectors, self.settings.itself - 1)
        self.pairs = (left * vectors + right).to(device)  # As a buffer, DDP would broadcast it.
        self.to(device)

    def forward(self, dense: Tensor, bags: Tensor) -> Tensor:
        if not dense.shape[1]:
            dense = functional.pad(dense, (0, 1), value=1)
        bottom = self._mlp(self.bottom, dense).relu_()
        vectors = torch.cat([bottom[:, None], bags.to(bottom.dtype)], 1)
        if self.settings.interaction == "dot":
            products = torch.bmm(vectors, vectors.mT).flatten(1)
            x = torch.cat([bottom, products.gather(1, self.pairs.expand(len(bottom), -1))], 1)
        else:
            x = x0 = vectors.flatten(1)
            layers = list(self.interaction.values())
            for down, up in zip(layers[::2], layers[1::2], strict=True):
                x = torch.addcmul(x, x0, up(down(x)))
        logits = self._mlp(self.top, x)
        if self.settings.first_order:
            logits = logits + self.first_order(bags.flatten(1))
        return logits.squeeze(1).float()

    def summed_loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        if self.settings.loss == "mse":
            return functional.mse_loss(logits.sigmoid(), labels, reduction="sum")
        return functional.binary_cross_entropy_with_logits(logits, labels, reduction="sum")

    def _mlp(self, layers: nn.ModuleDict, x: Tensor) -> Tensor:
        *hidden, last = layers.values()
        for layer in hidden:
            x = layer(x).relu_()
            if self.settings.dropout:
                x = functional.dropout(x, self.settings.dropout, self.training)
        return last(x)


def _stock_layers(block: nn.Module) -> nn.ModuleDict:
    return nn.ModuleDict(
        {
            name: nn.Linear(layer.inputs, layer.outputs, layer.bias is not None)
            for name, layer in block.named_children()
            if isinstance(layer, Linear)
        }
    )
