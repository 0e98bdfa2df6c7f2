"""One training step, on any number of devices."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor
from torch.profiler import record_function

from dlrm.batch import Batch
from dlrm.kernels import RowGradient, RowGroups
from dlrm.model import DropoutSeed
from dlrm.optim import Optimizer
from dlrm.parallel.replica import Replica
from dlrm.parallel.routing import Routed
from dlrm.parallel.values import WholeValue

Groups = Callable[[], RowGroups] | None
"""Where a lone device groups a matrix's bags during the step: what waits for that."""


class Step:
    """Trains a replica on one global batch after another. Nothing here waits for a GPU."""

    def __init__(self, replica: Replica) -> None:
        self.replica, self.world, self.model = replica, replica.world, replica.model
        config, device, flat = self.model.config, self.world.device, replica.flat
        tables = [None if m.frozen else m.weight.detach() for m in self.model.matrices]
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

    def initialize(self, batch_size: int) -> None:
        self.replica.initialize_tables()
        self.optimizer.initialize(batch_size)

    def __call__(self, batch: Routed | Batch, number: int) -> None:
        """Takes step `number`, from 0. A global batch on the device is routed on the spot."""
        replica, optimizer = self.replica, self.optimizer
        routed = batch if isinstance(batch, Routed) else replica.route_now(batch, True)
        share = routed.batch
        self.set_number(number)
        with self._span("tables/fetch"):
            replica.fetch_rows(routed)
        unsent = self._train(share) if self.profiling else replica.replay(self._train, share)
        for matrix, bag_gradients in unsent.items():
            with self._span("tables/reduce"):
                gradients = replica.exchanges[matrix].backward(routed.plans[matrix], bag_gradients)
                optimizer.update_tables(matrix, gradients, self.finite, self.key)

    def set_number(self, number: int) -> None:
        self.optimizer.schedule(number)
        key = (self.model.config.seed * 0x9E3779B1 + number) % 2**32
        self.key.fill_(key)
        # For what the network draws from torch, so that a resumed run draws the same.
        self._generator.manual_seed((key + (self.world.rank + 1) * 0x85EBCA6B) % 2**32)

    def _train(self, batch: Batch) -> dict[int, Tensor]:
        """All whose shapes are fixed. Returns, by matrix, the bags' gradients to be exchanged."""
        replica, world, flat = self.replica, self.world, self.replica.flat
        sums, groups, loss = self.forward(batch)
        all_used = flat.backward(loss, world.all_reduce_async if world.connected else None)
        replica.sync_buffers(batch.global_place.total)

        self.finite &= flat.grad_bucket.sum().abs_() < torch.inf  # `isfinite` takes four kernels.
        self.applied += self.finite
        self.loss_sum += flat.loss
        with self._span("optimizer"):
            used = None if all_used else flat.users > 0
            self.optimizer.update_dense(flat.gradient, self.finite, self.key, used)
        unsent = {}
        for matrix, (summed, own_groups) in enumerate(zip(sums, groups, strict=True)):
            if not summed.requires_grad:
                continue
            bag_gradients = torch.zeros_like(summed) if summed.grad is None else summed.grad
            if own_groups is None:
                unsent[matrix] = bag_gradients
                continue
            with self._span("tables/reduce"):
                gradient = RowGradient(own_groups(), bag_gradients)
                self.optimizer.update_tables(matrix, [gradient], self.finite, self.key)
        return unsent

    def forward(self, batch: Batch) -> tuple[list[Tensor], list[Groups], Tensor]:
        """A routed share's summed bags and groups, by matrix, and its part of the mean loss."""
        replica, (first, total) = self.replica, batch.global_place
        batch = self.model.split(batch)
        assert batch.labels is not None
        replica.set_mode(True, len(batch))
        sums, groups = [], []
        with self._span("tables"):
            for exchange in replica.exchanges:
                summed, own_groups = exchange.lookup(batch, self.model.compute_dtype, True)
                sums.append(summed.requires_grad_(not exchange.tables.frozen))
                groups.append(own_groups)
        logits = self.model.logits(batch, sums, DropoutSeed(self.key, first))
        losses = self.model.losses(logits, batch.labels)
        if batch.weights is None:
            return sums, groups, losses.sum() / total
        if self.world.connected:  # Routing has divided the weights by those of all the shares.
            return sums, groups, losses @ batch.weights
        return sums, groups, losses @ batch.weights / batch.weights.sum().clamp(min=1e-30)

    def state(self) -> dict[str, dict[str, WholeValue]]:
        """What a checkpoint holds: the `weights` that score, and all else under `optimizer`."""
        replica, optimizer, flat = self.replica, self.optimizer, self.replica.flat
        state: dict[str, WholeValue] = {}
        for key in optimizer.table_states[0]:
            tables = replica.table_values(own.get(key) for own in optimizer.table_states)
            state |= {f"{key}/{name}": value for name, value in tables.items()}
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
