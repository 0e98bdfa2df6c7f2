"""Applies each step's gradients to the network's weights and to the tables."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from dlrm.config import OptimizerConfig, OptimizerName
from dlrm.kernels import Kernels, RowGradient, UpdateRule
from dlrm.kernels.allocation import zeros
from dlrm.optim.rules import RULES, DenseUpdate, state_shapes
from dlrm.optim.schedule import average_rate, rate_factor


class Optimizer:
    """Updates `dense`, a flat vector of parameters of the given `sizes`, and the touched rows.

    `tables` has each matrix of rows, or None for one that is frozen.
    """

    def __init__(
        self,
        config: OptimizerConfig,
        dense: Tensor,
        sizes: Sequence[int],
        tables: Sequence[Tensor | None],
        kernels: Kernels,
    ) -> None:
        self.config, self.dense, self.tables, self.kernels = config, dense, tables, kernels
        self._sizes, self._starts = list(sizes), [0, *itertools.accumulate(sizes)]
        self.dense_rule = RULES[config.dense_rule]

        def new_state(name: OptimizerName, weights: Tensor) -> dict[str, Tensor]:
            shapes = state_shapes(name, weights.shape, len(sizes))
            return {key: zeros(shape, torch.float32, dense.device) for key, shape in shapes.items()}

        self.dense_state = new_state(config.dense_rule, dense)
        self.table_states = [{} if t is None else new_state(config.table_rule, t) for t in tables]
        # Rates live on the device, so that a captured step sees them change.
        self._full_rates = dense.new_tensor(config.rates)
        self._rates = torch.zeros_like(self._full_rates)
        self.average = torch.zeros_like(dense) if config.average else None
        """Of the dense weights. One of the tables would double their memory, and gains nothing."""
        self._average_rate = dense.new_zeros(())

    def initialize(self, batch_size: int) -> None:
        for state in self.table_states:
            if "sum" in state:
                state["sum"].fill_(self.initial_sum(batch_size))

    def initial_sum(self, batch_size: int) -> float:
        """A sample's gradient is divided by the batch size, and the accumulators hold squares."""
        return self.config.table_prior / batch_size**2

    def rescale(self, old_batch_size: int, batch_size: int) -> None:
        """Keeps the weight of all that Adagrad has seen, against batches of another size."""
        for state in self.dense_state, *self.table_states:
            if "sum" in state:
                state["sum"] *= (old_batch_size / batch_size) ** 2

    def schedule(self, step: int) -> None:
        if self.average is not None:
            self._average_rate.fill_(average_rate(step))
        torch.mul(self._full_rates, rate_factor(self.config, step), out=self._rates)

    def update_dense(
        self,
        gradient: Tensor,
        enabled: Tensor,
        key: Tensor,
        used: Tensor | None = None,
    ) -> None:
        """Applies one step's gradients, unless `enabled`, a flag on the device, is false.

        `used` has a flag for each parameter, where some may have had no part in the step. As in
        torch, such a parameter does not decay, and its state stays as it is.
        """
        count, lr = len(self._sizes), self._rates[0] * enabled
        if used is not None:
            for i, is_used in enumerate(used & enabled):
                self._update_span(i, i + 1, gradient, lr * is_used, is_used, key)
        elif count:
            self._update_span(0, count, gradient, lr, enabled, key)
        if self.average is not None:
            self.average.lerp_(self.dense, self._average_rate)

    def update_tables(
        self, matrix: int, gradients: Sequence[RowGradient], enabled: Tensor, key: Tensor
    ) -> None:
        config, lr = self.config, self._rates[1] * enabled
        rule = UpdateRule(config.table_rule, lr, config.table_weight_decay, key)
        weight, state = self.tables[matrix], self.table_states[matrix].get("sum")
        assert weight is not None
        for gradient in gradients:
            self.kernels.update_rows(weight, state, gradient, rule)

    def _update_span(
        self, first: int, stop: int, gradient: Tensor, lr: Tensor, enabled: Tensor, key: Tensor
    ) -> None:
        weights, state, sizes = self.dense, self.dense_state, self._sizes
        if stop - first < len(sizes):
            parameters, span = slice(first, stop), slice(self._starts[first], self._starts[stop])
            weights, gradient, sizes = weights[span], gradient[span], sizes[parameters]
            state = {
                name: state[name][parameters if per == "parameter" else span]
                for name, per in self.dense_rule.state.items()
            }
        decay = self.config.weight_decay
        update = DenseUpdate(weights, gradient, state, sizes, lr, decay, enabled, key)
        self.dense_rule.update_dense(update, self.kernels)

    @contextmanager
    def averaged(self) -> Iterator[None]:
        """Puts the average, if there is one, in the dense weights' place."""
        if self.average is None:
            yield
            return
        live = self.dense.clone()
        self.dense.copy_(self.average)
        try:
            yield
        finally:
            self.dense.copy_(live)
