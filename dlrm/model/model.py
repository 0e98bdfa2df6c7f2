"""The whole model: the tables, and a network after them."""

from collections.abc import Iterator, Sequence
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from dlrm.batch import Batch, InputShape
from dlrm.config import Config, Normal
from dlrm.errors import DlrmError
from dlrm.model import layout
from dlrm.model.boundary import Features, History, ModelSpec
from dlrm.model.dropout import DropoutSeed
from dlrm.model.embeddings import Embeddings
from dlrm.model.fused import FusedModule
from dlrm.model.init import draw, initialize_linears, table_distribution
from dlrm.model.lookups import Lookups
from dlrm.model.losses import TaskLosses
from dlrm.model.mlp import Linear
from dlrm.model.networks import NetworkClass, build_network
from dlrm.model.precision import DTYPES, autocast, float32_defaults
from dlrm.tasks import Task, is_one_binary, stated_tasks


class Model(nn.Module):
    """Dense values [samples, dense] and ids, as in `Batch` -> logits [samples], or for several
    labels [samples, labels].

    The network is built on the CPU. The tables have no memory yet: the caller places them.
    `matrices` holds them by width. `tables` is the first of those, and in most models the only one.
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
        self.spec = ModelSpec(
            shape.dense, names, dim, len(tasks), means, config.seed, shape.sequences
        )
        weights = config.model.label_weights
        self.task_losses = None if is_one_binary(tasks) else TaskLosses(tasks, weights)
        dtype, plain = DTYPES[config.tables.dtype], layout.is_plain(shape, dim)
        self.matrices = [
            Embeddings(tables, width, dtype, frozen, by_row=not plain)
            for (width, frozen), tables in layout.matrices(shape, dim).items()
        ]
        self.tables, self.other_tables = self.matrices[0], nn.ModuleList(self.matrices[1:])
        self.lookups = None
        if not plain:
            with float32_defaults(), torch.random.fork_rng([]):
                self.lookups = Lookups(shape, self.matrices, dim)
            initialize_linears(self.lookups, "base_rate", config.seed)
        self.network = build_network(network, self.spec, config)
        for module in self.modules():
            if isinstance(module, FusedModule):
                module.kernels = config.kernels

    def forward(
        self,
        dense: Tensor,
        ids: Tensor,
        offsets: Tensor | None = None,
        id_weights: Tensor | None = None,
        sequences: Sequence[Tensor] = (),
    ) -> Tensor:
        batch = Batch(dense, ids, offsets, id_weights=id_weights, sequences=tuple(sequences))
        self.check(batch)
        return self.score(batch)

    def check(self, batch: Batch) -> None:
        """Refuses a batch of another shape than the model's."""
        dense, ids, offsets = batch.dense, batch.ids, batch.offsets
        samples, tables = dense.shape[0], len(self.shape.tables)
        bags = ids.numel() if offsets is None else offsets.shape[0] - 1
        if dense.shape != (samples, self.shape.dense) or bags != samples * tables:
            raise ValueError(
                f"each sample needs {self.shape.dense} dense values and {tables} bags, "
                f"but dense is {list(dense.shape)} and there are {bags} bags"
            )
        if self.lookups is not None:
            self.lookups.check(batch)

    def split(self, batch: Batch) -> Batch:
        """The batch as the matrices look it up, which for most models is as it comes."""
        return batch if self.lookups is None or batch.bags else self.lookups.split(batch)

    def split_if_ragged(self, batch: Batch) -> Batch:
        """For before a replay, which can split only a batch whose ids need no counting."""
        return batch if batch.offsets is None else self.split(batch)

    def score(self, batch: Batch) -> Tensor:
        """The logits, from whole tables."""
        batch, dtype = self.split(batch), self.compute_dtype
        sums = [matrix(*batch.bags_of(n)[:2], dtype) for n, matrix in enumerate(self.matrices)]
        return self.logits(batch, sums)

    def logits(
        self, batch: Batch, sums: Sequence[Tensor], seed: DropoutSeed | None = None
    ) -> Tensor:
        """The one call of the network, in the dtype of each matrix's summed bags."""
        samples, spec = batch.dense.shape[0], self.spec
        if not samples:  # A device's share may be empty, which many layers refuse.
            none = sums[0][:0].sum(1, dtype=torch.float32)
            return none[:, None].expand(0, spec.outputs).squeeze(1)
        with autocast(sums[0], sums[0].dtype):
            logits = self.network(self._features(batch, sums, seed))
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

    def _features(self, batch: Batch, sums: Sequence[Tensor], seed: DropoutSeed | None) -> Features:
        samples, tables = batch.dense.shape[0], len(self.spec.tables)
        sequences: dict[str, History] = {}
        if self.lookups is None:
            pooled = sums[0].view(samples, tables, self.spec.dim)
        else:
            pooled, sequences = self.lookups.combine(batch, sums)
        if self.config.tables.pooling == "mean" and batch.offsets is not None:
            pooled = pooled / batch.offsets.diff().clamp(min=1).view(samples, tables, 1)
        return Features(batch.dense, pooled, seed, sequences)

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

    def can_replay(self, batch: Batch) -> bool:
        """Bags that are summed after their lookup give tensors of another size in every batch."""
        return len(batch.bags) <= len(self.matrices)

    def projections(self) -> dict[str, Linear]:
        """Of the tables with a width of their own, under names like `tables/item:projection`."""
        if self.lookups is None:
            return {}
        return {
            f"tables/{self.shape.tables[int(number)].name}:projection": cast(Linear, layer)
            for number, layer in self.lookups.projections.items()
        }

    def named_layers(self) -> dict[str, nn.Module]:
        """Every block and layer, under a name like `tables`, `bottom` or `top/fc2`."""
        layers = {name.replace(".", "/"): layer for name, layer in self.network.named_modules()}
        del layers[""]
        return {"tables": self.tables} | self.projections() | layers

    def dense_parameters(self) -> dict[str, nn.Parameter]:
        """All but the tables, each once, under names like `top/fc2/weight`."""
        own = {name.replace(".", "/"): value for name, value in self.network.named_parameters()}
        return {name: layer.weight for name, layer in self.projections().items()} | own

    def network_state(self) -> dict[str, Tensor]:
        """Those parameters and the network's buffers themselves, under every name they have."""
        state = self.network.state_dict(keep_vars=True)
        own = {name.replace(".", "/"): value for name, value in state.items()}
        return {name: layer.weight for name, layer in self.projections().items()} | own

    def named_values(self) -> dict[str, Tensor]:
        """A view of each table and of the dense state, under its name in a checkpoint."""
        tables = {
            f"tables/{name}": matrix.weight.detach()[span]
            for matrix in self.matrices
            for name, span in matrix.spans.items()
        }
        return tables | {name: value.detach() for name, value in self.network_state().items()}

    def initial_rows(self) -> Iterator[tuple[str, int, Tensor]]:
        """The tables' starting values in blocks: the name, the block's first row, and the block."""
        for table in self.shape.tables:
            first, *remainder = layout.stored_parts(table, self.spec.dim)
            starts = [(first, table_distribution(self.config.tables.init, table.rows))]
            # So the products are as large as plain rows, and ids that collide start far apart.
            for part, distribution in starts + [(part, Normal(std=1)) for part in remainder]:
                name, shape = f"tables/{part.name}", (part.rows, cast(int, part.dim))
                for first_row, block in draw(distribution, shape, self.config.seed, name):
                    yield name, first_row, block


class DLRM(Model):
    """The built-in model with its tables in memory, for use in any PyTorch program."""

    def __init__(self, shape: InputShape, config: Config) -> None:
        super().__init__(shape, config)
        for matrix in self.matrices:
            matrix.set_weight(torch.empty(matrix.weight.shape, dtype=matrix.weight.dtype))
        values = self.named_values()
        for name, start, block in self.initial_rows():
            values[name][start : start + len(block)] = block
