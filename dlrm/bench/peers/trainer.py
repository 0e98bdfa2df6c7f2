"""The base class of the PyTorch and TorchRec peers."""

from collections.abc import Callable

import torch
import torch._dynamo  # Else the first optimizer imports it, and counts it as its own memory.
from torch import Tensor
from torch.nn import functional

from dlrm.batch import Batch
from dlrm.bench.peers.network import stock_network
from dlrm.bench.plan import Mode
from dlrm.bench.system import System, UnsupportedError
from dlrm.parallel.replica import Replica

_COPY_BLOCK_ROWS = 2**16
_OPTIMIZERS: dict[str, Callable[..., torch.optim.Optimizer]] = {
    "sgd": torch.optim.SGD,
    "adagrad": torch.optim.Adagrad,
    "adamw": torch.optim.AdamW,
}


class Trainer(System):
    """A copy of our model with fp32 weights, trained at a constant rate with no weight decay."""

    def __init__(self, replica: Replica) -> None:
        model, world = replica.model, replica.world
        if not model.shape.tables:
            raise UnsupportedError("the model has no tables")
        own_form = (t.dim not in (None, model.spec.dim) or t.collisions for t in model.shape.tables)
        if any(own_form) or any(t.frozen or t.weighted or t.scale != 1 for t in model.shape.tables):
            raise UnsupportedError("it has no compact, pretrained or weighted tables")
        data, settings = model.config.data, model.config.model
        if data.regression or settings.label_weights or settings.experts > 1:
            raise UnsupportedError("it has no regression, label weights or experts")
        self.shape, self.config, self.world = model.shape, model.config, world
        self.network = stock_network(model, world.device)
        rules, parameters = model.config.optimizer, self.network.parameters()
        lr, self.table_lr = rules.rates
        # Torch's Adagrad is fused on CPUs only.
        fused = rules.dense_rule != "adagrad" or world.device.type == "cpu"
        self.optimizer = _OPTIMIZERS[rules.dense_rule](
            parameters, lr, weight_decay=0, fused=fused or None
        )

    @torch.no_grad()
    def copy_weights(self, replica: Replica, tables: dict[str, Tensor]) -> None:
        """Writes our weights into the network, and into the tables given. A collective."""
        values: dict[str, Tensor] = {f"tables/{name}": rows for name, rows in tables.items()}
        values |= {key.replace(".", "/"): value for key, value in self.network.named_parameters()}
        for name, value in replica.weights().items():
            for start in range(0, len(value), _COPY_BLOCK_ROWS):
                block = value.read(start, min(start + _COPY_BLOCK_ROWS, len(value)))
                if name in values:
                    values[name][start : start + len(block)] = block

    def update_tables(self) -> None:
        """The tables' optimizer step. Does nothing where that is fused into the backward pass."""

    def step_function(
        self, mode: Mode, samples: int, logits: Callable[[Batch], Tensor]
    ) -> Callable[[Batch], Tensor]:
        """A step around `logits`, on this device's share of a global batch of `samples`."""
        if self.network.training != (mode == "train"):
            self.network.train(mode == "train")
        dtype = self.dtype

        def forward(batch: Batch) -> Tensor:
            if dtype == torch.float32:
                return logits(batch)
            with torch.autocast(self.world.device.type, dtype):
                return logits(batch)

        @torch.no_grad()
        def predict(batch: Batch) -> Tensor:
            return forward(batch).sigmoid()

        def train(batch: Batch) -> Tensor:
            assert batch.labels is not None
            # The devices' gradients are averaged, and their shares may be uneven.
            loss = self._summed_loss(forward(batch), batch.labels)
            loss = loss * (self.world.size / samples)
            self.optimizer.zero_grad()
            loss.backward()
            self.optimizer.step()
            self.update_tables()
            return loss.detach()

        return train if mode == "train" else predict

    def _summed_loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        if logits.dim() > labels.dim():  # Each member of an ensemble has its own loss.
            labels = labels[:, None].expand_as(logits)
        if self.config.model.loss == "mse":
            return functional.mse_loss(logits.sigmoid(), labels, reduction="sum")
        return functional.binary_cross_entropy_with_logits(logits, labels, reduction="sum")


def to_table_major(batch: Batch, tables: int) -> tuple[Batch, list[int]]:
    """The batch with its bags ordered by table and then by sample, and each table's id count."""
    if batch.offsets is None:
        ids = batch.ids.T.flatten()
        offsets = torch.arange(len(ids) + 1, device=ids.device)
    else:
        starts, lengths = (
            values.view(-1, tables).T.flatten()
            for values in (batch.offsets[:-1], batch.offsets.diff())
        )
        offsets = functional.pad(lengths.cumsum(0), (1, 0))
        moves = (starts - offsets[:-1]).repeat_interleave(lengths)
        ids = batch.ids[moves + torch.arange(len(moves), device=moves.device)]
    counts = offsets.diff().view(tables, len(batch)).sum(1).tolist()
    return Batch(batch.dense, ids.long(), offsets, batch.labels, sequences=batch.sequences), counts
