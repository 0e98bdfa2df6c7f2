"""The whole model: the tables, and a network after them."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from dlrm.batch import Batch, InputShape
from dlrm.config import Config
from dlrm.errors import DlrmError
from dlrm.model.boundary import Features, ModelSpec
from dlrm.model.dropout import DropoutSeed
from dlrm.model.embeddings import Embeddings
from dlrm.model.fused import FusedModule
from dlrm.model.init import draw, table_distribution
from dlrm.model.losses import TaskLosses
from dlrm.model.networks import NetworkClass, build_network
from dlrm.model.precision import DTYPES, autocast
from dlrm.tasks import Task, is_one_binary, stated_tasks


class Model(nn.Module):
    """Dense values [samples, dense] and ids, as in `Batch` -> logits [samples], or for several
    labels [samples, labels].

    The network is built on the CPU. The tables have no memory yet: the caller places them.
    Training needs the `tasks` that were fitted to the labels.
    """

    def __init__(
        self,
        shape: InputShape,
        config: Config,
        network: NetworkClass = None,
        tasks: Sequence[Task] = (),
    ) -> None:
        super().__init__()
        self.shape, self.config = shape, config
        self.compute_dtype = torch.float32
        self.logit_shift = 0.0
        """Added to every logit, where `--init-from` changed the share of negatives kept."""
        names, dim = tuple(table.name for table in shape.tables), config.model.table_dim
        tasks = tasks or stated_tasks(config.data.binary_labels, config.data.regression)
        means = tuple(task.mean if task.is_probability else 0.5 for task in tasks)
        self.spec = ModelSpec(shape.dense, names, dim, len(tasks), means, config.seed)
        weights = config.model.label_weights
        self.task_losses = None if is_one_binary(tasks) else TaskLosses(tasks, weights)
        self.tables = Embeddings(shape.tables, dim, DTYPES[config.tables.dtype])
        self.network = build_network(network, self.spec, config)
        for module in self.modules():
            if isinstance(module, FusedModule):
                module.kernels = config.kernels

    def forward(self, dense: Tensor, ids: Tensor, offsets: Tensor | None = None) -> Tensor:
        samples, tables = dense.shape[0], len(self.shape.tables)
        bags = ids.numel() if offsets is None else offsets.shape[0] - 1
        if dense.shape != (samples, self.shape.dense) or bags != samples * tables:
            raise ValueError(
                f"each sample needs {self.shape.dense} dense values and {tables} bags, "
                f"but dense is {list(dense.shape)} and there are {bags} bags"
            )
        summed = self.tables(ids, offsets, self.compute_dtype)
        return self.logits(Batch(dense, ids, offsets), summed)

    def logits(self, batch: Batch, summed: Tensor, seed: DropoutSeed | None = None) -> Tensor:
        """The one call of the network, in the dtype of the bags' sums [samples * tables, dim]."""
        samples, spec = batch.dense.shape[0], self.spec
        if not samples:  # A device's share may be empty, which many layers refuse.
            none = summed.sum(1, dtype=torch.float32)
            return none[:, None].expand(0, spec.outputs).squeeze(1)
        if self.config.tables.pooling == "mean" and batch.offsets is not None:
            summed = summed / batch.offsets.diff().clamp(min=1)[:, None]
        features = Features(batch.dense, summed.view(samples, len(spec.tables), spec.dim), seed)
        with autocast(summed, summed.dtype):
            logits = self.network(features)
        members = self.config.model.members or 1
        shape = (
            (samples, members, spec.outputs)
            if members > 1 and self.training
            else (samples, spec.outputs)
        )
        if not isinstance(logits, Tensor) or logits.shape != shape:
            found = list(logits.shape) if isinstance(logits, Tensor) else type(logits).__name__
            raise DlrmError(
                f"{type(self.network).__name__}.forward must return logits [samples, outputs], "
                f"here [{samples}, {spec.outputs}], but returned {found}"
            )
        logits = (logits if spec.outputs > 1 else logits.squeeze(-1)).float()
        return logits + self.logit_shift if self.logit_shift else logits

    def losses(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Each sample's loss. For an ensemble it is the members' mean, and yet each member gets
        the gradient that it would get alone."""
        if logits.dim() > labels.dim():
            total = self.losses(logits, labels[:, None].expand_as(logits)).sum(1)
            return total - total.detach() * (1 - 1 / logits.shape[1])
        if self.task_losses is not None:
            losses = self.task_losses(logits, labels)
            return losses.sum(-1) if self.spec.outputs > 1 else losses
        if self.config.model.loss == "mse":
            return (logits.sigmoid() - labels).square()
        return functional.binary_cross_entropy_with_logits(logits, labels, reduction="none")

    @property
    def replayable(self) -> bool:
        """Whether the network's own class allows replay. A subclass must say so again."""
        return self.config.replay and bool(vars(type(self.network)).get("replayable"))

    def named_layers(self) -> dict[str, nn.Module]:
        """Every block and layer, under a name like `tables`, `bottom` or `top/fc2`."""
        layers = {name.replace(".", "/"): layer for name, layer in self.network.named_modules()}
        del layers[""]
        return {"tables": self.tables} | layers

    def network_state(self) -> dict[str, Tensor]:
        """The network's parameters and buffers themselves, under names like `top/fc2/weight`."""
        state = self.network.state_dict(keep_vars=True)
        return {name.replace(".", "/"): value for name, value in state.items()}

    def named_values(self) -> dict[str, Tensor]:
        """A view of each table and of the network's state, under its name in a checkpoint."""
        weight = self.tables.weight.detach()
        tables = {f"tables/{name}": weight[span] for name, span in self.tables.spans.items()}
        return tables | {name: value.detach() for name, value in self.network_state().items()}

    def initial_rows(self) -> Iterator[tuple[str, int, Tensor]]:
        """The tables' starting values in blocks: the name, the block's first row, and the block."""
        for table in self.shape.tables:
            name, shape = f"tables/{table.name}", (table.rows, self.tables.dim)
            distribution = table_distribution(self.config.tables.init, table.rows)
            for first_row, block in draw(distribution, shape, self.config.seed, name):
                yield name, first_row, block


class DLRM(Model):
    """The built-in model with its tables in memory, for use in any PyTorch program."""

    def __init__(self, shape: InputShape, config: Config) -> None:
        super().__init__(shape, config)
        self.tables.weight = nn.Parameter(
            torch.empty(self.tables.weight.shape, dtype=self.tables.weight.dtype)
        )
        values = self.named_values()
        for name, start, block in self.initial_rows():
            values[name][start : start + len(block)] = block
