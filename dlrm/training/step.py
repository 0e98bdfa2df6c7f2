"""One training step, on any number of devices."""

import torch
from torch import Tensor

from dlrm.batch import Batch
from dlrm.model import Noise
from dlrm.optim import Optimizer
from dlrm.parallel.replica import Replica
from dlrm.parallel.values import WholeValue


class Step:
    """Trains a replica on one global batch after another. Nothing here waits for a GPU."""

    def __init__(self, replica: Replica) -> None:
        self.replica, self.world, self.model = replica, replica.world, replica.model
        config, device = self.model.config, self.world.device
        tables = self.model.tables.weight.detach()
        self.optimizer = Optimizer(config.optimizer, replica.dense, tables, replica.kernels)
        self.key = torch.zeros((), dtype=torch.int64, device=device)
        """Keys this step's dropout and rounding."""
        self.finite = torch.ones((), dtype=torch.bool, device=device)
        """False from the first non-finite loss or gradient on, which freezes the weights."""
        self.applied = torch.zeros((), dtype=torch.int64, device=device)
        """How many steps have changed the weights."""
        self.loss_sum = torch.zeros((), dtype=torch.float64, device=device)
        self._replayed = replica.replayed(self._train)

    def initialize(self, click_rate: float, batch_size: int) -> None:
        self.replica.initialize(click_rate)
        self.optimizer.initialize(batch_size)

    def __call__(self, batch: Batch, number: int, eagerly: bool = False) -> None:
        """Takes step `number`, from 0, on a global batch that is on the device."""
        self.set_number(number)
        (self._train if eagerly else self._replayed)(batch)

    def set_number(self, number: int) -> None:
        self.optimizer.schedule(number)
        self.key.fill_((self.model.config.seed * 0x9E3779B1 + number) % 2**32)

    def _train(self, batch: Batch) -> None:
        replica, world = self.replica, self.world
        bags, loss = self.forward(batch)
        replica.zero_gradients()
        loss.backward()
        assert bags.grad is not None

        replica.loss.copy_(loss.detach())
        world.start_sum(replica.message)
        row_gradients = replica.exchange.reduce(bags.grad)
        world.finish_sums()

        self.finite &= replica.message.sum().isfinite()
        self.optimizer.update(replica.gradient, row_gradients, self.finite, self.key)
        self.applied += self.finite
        self.loss_sum += replica.loss

    def forward(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """This device's bags, and its part of the global batch's mean loss."""
        share = self.world.share(len(batch))
        mine = batch[share]
        assert mine.labels is not None
        bags = self.replica.exchange.lookup(batch, share, self.model.compute_dtype, training=True)
        logits = self.model.logits(mine, bags.requires_grad_(), Noise(self.key, share.start))
        losses = self.model.losses(logits, mine.labels)
        if batch.weights is None:
            return bags, losses.sum() / len(batch)
        return bags, losses @ batch.weights[share] / batch.weights.sum().clamp(min=1e-30)

    def state(self) -> dict[str, dict[str, WholeValue]]:
        """What a checkpoint holds: the `weights` that score, and all else under `optimizer`."""
        replica, optimizer = self.replica, self.optimizer
        state = {"weights": replica.weights(), "optimizer": {}}
        if optimizer.dense_state is not None and optimizer.table_state is not None:
            state["optimizer"] = replica.values(optimizer.dense_state, optimizer.table_state)
        if optimizer.average is not None:
            state["weights"] |= replica.dense_values(optimizer.average)
            live = replica.dense_values(replica.dense)
            state["optimizer"] |= {f"live/{name}": value for name, value in live.items()}
        return state
