"""One training step, on any number of devices."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.profiler import record_function

from dlrm.batch import Batch
from dlrm.model import DropoutSeed
from dlrm.optim import Optimizer
from dlrm.parallel.replica import Replica
from dlrm.parallel.values import WholeValue


class Step:
    """Trains a replica on one global batch after another. Nothing here waits for a GPU."""

    def __init__(self, replica: Replica) -> None:
        self.replica, self.world, self.model = replica, replica.world, replica.model
        config, device, flat = self.model.config, self.world.device, replica.flat
        tables = self.model.tables.weight.detach()
        self.optimizer = Optimizer(
            config.optimizer, flat.weights, flat.sizes, tables, replica.kernels
        )
        self.key = torch.zeros((), dtype=torch.int64, device=device)
        """Seeds this step's fused dropout and stochastic rounding."""
        self.finite = torch.ones((), dtype=torch.bool, device=device)
        """False from the first non-finite loss or gradient on, which freezes the weights."""
        self.applied = torch.zeros((), dtype=torch.int64, device=device)
        """How many steps have changed the weights."""
        self.loss_sum = torch.zeros((), dtype=torch.float64, device=device)
        self.profiling = False
        """Whether steps label their parts for the profiler, and so run eagerly."""
        self._generator = torch.default_generator
        if device.type == "cuda":
            self._generator = torch.cuda.default_generators[self.key.device.index]
        self._replayed = replica.replayed(self._train)

    def initialize(self, batch_size: int) -> None:
        self.replica.initialize_tables()
        self.optimizer.initialize(batch_size)

    def __call__(self, batch: Batch, number: int) -> None:
        """Takes step `number`, from 0, on a global batch that is on the device."""
        self.set_number(number)
        (self._train if self.profiling else self._replayed)(batch)

    def set_number(self, number: int) -> None:
        self.optimizer.schedule(number)
        key = (self.model.config.seed * 0x9E3779B1 + number) % 2**32
        self.key.fill_(key)
        # For what the network draws from torch, so that a resumed run draws the same.
        self._generator.manual_seed((key + (self.world.rank + 1) * 0x85EBCA6B) % 2**32)

    def _train(self, batch: Batch) -> None:
        replica, world, flat = self.replica, self.world, self.replica.flat
        summed, plan, loss = self.forward(batch)
        all_used = flat.backward(loss)

        wait = world.all_reduce_async(flat.grad_bucket)
        with self._span("tables/reduce"):
            bag_gradients = torch.zeros_like(summed) if summed.grad is None else summed.grad
            row_gradients = replica.exchange.backward(plan, bag_gradients)
        wait()
        replica.sync_buffers(len(batch))

        self.finite &= flat.grad_bucket.sum().abs_() < torch.inf  # `isfinite` takes four kernels.
        with self._span("optimizer"):
            used = None if all_used else flat.users > 0
            self.optimizer.update(flat.gradient, row_gradients, self.finite, self.key, used)
        self.applied += self.finite
        self.loss_sum += flat.loss

    def forward(self, batch: Batch) -> tuple[Tensor, Any, Tensor]:
        """This device's summed bags, their lookup's plan, and its part of the batch's mean loss."""
        replica, share = self.replica, self.world.local_slice(len(batch))
        mine = batch[share]
        assert mine.labels is not None
        replica.set_mode(True, len(mine))
        with self._span("tables"):
            summed, plan = replica.exchange.lookup(batch, share, self.model.compute_dtype, True)
        logits = self.model.logits(
            mine, summed.requires_grad_(), DropoutSeed(self.key, share.start)
        )
        losses = self.model.losses(logits, mine.labels)
        if batch.weights is None:
            return summed, plan, losses.sum() / len(batch)
        return summed, plan, losses @ batch.weights[share] / batch.weights.sum().clamp(min=1e-30)

    def state(self) -> dict[str, dict[str, WholeValue]]:
        """What a checkpoint holds: the `weights` that score, and all else under `optimizer`."""
        replica, optimizer, flat = self.replica, self.optimizer, self.replica.flat
        state: dict[str, WholeValue] = {}
        for key, storage in optimizer.table_state.items():
            state |= {f"{key}/{name}": v for name, v in replica.table_values(storage).items()}
        dense = optimizer.dense_state | (
            {} if optimizer.average is None else {"live": flat.weights}
        )
        for key, vector in dense.items():
            whole = optimizer.dense_rule.state.get(key) == "parameter"
            parts = zip(flat.names, vector.unbind() if whole else flat.views(vector), strict=True)
            state |= {f"{key}/{name}": WholeValue(part) for name, part in parts}
        return {"weights": replica.weights(optimizer.average), "optimizer": state}

    def _span(self, name: str) -> AbstractContextManager[object]:
        return record_function(self.world.scope() + name) if self.profiling else nullcontext()
