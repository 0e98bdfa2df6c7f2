"""The model: tables, a bottom MLP, an interaction and a top MLP."""

from collections.abc import Iterator
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from dlrm.batch import Batch, InputShape
from dlrm.config import Config, KernelName, Precision
from dlrm.errors import DlrmError
from dlrm.model.init import Distribution, draw, linear_distributions, table_distribution
from dlrm.model.interactions import build_interaction
from dlrm.model.mlp import MLP, Linear, Noise
from dlrm.model.tables import Tables

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}


def checked_dtype(precision: Precision, kernels: KernelName) -> torch.dtype:
    if precision not in DTYPES:
        raise DlrmError(f"precision is fp32 or bf16, not {precision!r}")
    if precision == "bf16" and kernels == "numba":
        raise DlrmError("bf16 compute is for GPUs; to try it on a CPU, set kernels=reference")
    return DTYPES[precision]


class DLRM(nn.Module):
    """Dense values [samples, dense] and ids, as in `Batch` -> logits [samples].

    Every width follows from `shape`, and each call may bring another number of samples.
    With `model.first_order`, a `Linear` from the flattened bags adds its output to the top's.
    """

    def __init__(self, shape: InputShape, config: Config) -> None:
        super().__init__()
        self.shape, self.config = shape, config
        self.compute_dtype = torch.float32
        model, kernels = config.model, config.kernels
        self.tables = Tables(shape.tables, model.dim, DTYPES[config.tables.dtype], kernels)
        # With no dense values the bottom is one learned vector, so `dot` still sees a lone table.
        bottom = [shape.dense, *model.bottom] if shape.dense else [1]
        self.bottom = MLP([*bottom, model.dim], kernels, model.dropout, gives_logit=False)
        self.interaction = build_interaction(model, len(shape.tables), kernels)
        top = [self.interaction.outputs, *model.top, 1]
        self.top = MLP(top, kernels, model.dropout, gives_logit=True)
        self.first_order = None
        if model.first_order and shape.tables:
            self.first_order = Linear(len(shape.tables) * model.dim, 1, kernels, bias=False)
        if not self.tables.weight.is_meta:
            values = self.named_values()
            for name, start, block in self.initial_values():
                values[name][start : start + len(block)] = block

    @classmethod
    def unallocated(cls, shape: InputShape, config: Config) -> Self:
        """The model with its parameters' shapes but no memory, for the caller to place and fill."""
        with torch.device("meta"):
            return cls(shape, config)

    def forward(self, dense: Tensor, ids: Tensor, offsets: Tensor | None = None) -> Tensor:
        samples, tables = dense.shape[0], len(self.shape.tables)
        bags = ids.numel() if offsets is None else offsets.shape[0] - 1
        if dense.shape != (samples, self.shape.dense) or bags != samples * tables:
            raise ValueError(
                f"each sample needs {self.shape.dense} dense values and {tables} bags, "
                f"but dense is {list(dense.shape)} and there are {bags} bags"
            )
        noise = Noise(torch.randint(2**32, (), device=dense.device)) if self.training else None
        summed = self.tables(ids, offsets, self.compute_dtype)
        return self.logits(Batch(dense, ids, offsets), summed, noise)

    def logits(self, batch: Batch, summed: Tensor, noise: Noise | None = None) -> Tensor:
        """Everything after the lookup, given each bag's sum as [samples * tables, dim]."""
        if self.config.tables.pooling == "mean" and batch.offsets is not None:
            summed = summed / batch.offsets.diff().clamp(min=1)[:, None]
        bags = summed.view(batch.dense.shape[0], len(self.shape.tables), self.tables.dim)
        dense = batch.dense if self.shape.dense else functional.pad(batch.dense, (0, 1), value=1)
        bottom = self.bottom(dense.to(bags.dtype), noise)
        logits = self.top(self.interaction(bottom, bags), noise)
        if self.first_order is not None:
            logits = logits + self.first_order(bags.flatten(1).float())
        return logits.squeeze(1)

    def losses(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Each sample's loss."""
        if self.config.model.loss == "mse":
            return (logits.sigmoid() - labels).square()
        return functional.binary_cross_entropy_with_logits(logits, labels, reduction="none")

    def named_layers(self) -> dict[str, nn.Module]:
        """Every block and layer, under a name like `tables`, `bottom` or `top/fc2`."""
        return {name.replace(".", "/"): layer for name, layer in self.named_modules() if name}

    def has_added_layers(self) -> bool:
        """Whether it holds modules from elsewhere, which may do what a replay cannot repeat."""
        return not all(type(layer).__module__.startswith("dlrm.") for layer in self.modules())

    def dense_parameters(self) -> dict[str, nn.Parameter]:
        """All parameters but the tables, under names like `top/fc2/weight`."""
        return {
            name.replace(".", "/"): parameter
            for name, parameter in self.named_parameters()
            if parameter is not self.tables.weight
        }

    def named_values(self) -> dict[str, Tensor]:
        """A view of each table and each other parameter, under its name in a checkpoint."""
        weight = self.tables.weight.detach()
        tables = {f"tables/{name}": weight[span] for name, span in self.tables.spans.items()}
        return tables | {name: value.detach() for name, value in self.dense_parameters().items()}

    def initial_values(self, click_rate: float = 0.5) -> Iterator[tuple[str, int, Tensor]]:
        """The starting weights in blocks: a value's name, the block's first row, and the block."""
        for name, shape, distribution in self._initial_distributions(click_rate):
            for first_row, block in draw(distribution, shape, self.config.seed, name):
                yield name, first_row, block

    def _initial_distributions(
        self, click_rate: float
    ) -> Iterator[tuple[str, tuple[int, ...], Distribution]]:
        for table in self.shape.tables:
            distribution = table_distribution(self.config.tables.init, table.rows)
            yield f"tables/{table.name}", (table.rows, self.tables.dim), distribution
        *_, logit_layer = self.top.children()
        log_odds = float(torch.tensor(click_rate).logit(eps=1e-6))
        for name, layer in self.named_layers().items():
            if isinstance(layer, Linear):
                bias = log_odds if layer is logit_layer else 0.0
                start = linear_distributions(
                    self.config.model.init, layer.inputs, layer.outputs, bias
                )
                for key, value in layer.named_parameters():
                    yield f"{name}/{key}", value.shape, start[key]
