"""The weighted sum `w = 1·w + (-lr)·g`, and the two Adagrads that share its path."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from dlrm.config import OptimizerConfig, OptimizerName
from dlrm.kernels import Kernels, RowGradient, UpdateRule
from dlrm.kernels.allocation import zeros
from dlrm.optim.schedule import average_rate, rate_factor

Shape = tuple[int, ...]


def state_shapes(name: OptimizerName, dense: Shape, tables: Shape) -> tuple[Shape, Shape] | None:
    """The shapes of the accumulators for dense weights and for tables. SGD has none."""
    if name == "sgd":
        return None
    return dense, tables[:1] if name == "rowwise_adagrad" else tables


class Optimizer:
    """Updates a flat vector of dense weights whole, and the tables on their touched rows only."""

    def __init__(
        self, config: OptimizerConfig, dense: Tensor, tables: Tensor, kernels: Kernels
    ) -> None:
        self.config, self.dense, self.tables, self.kernels = config, dense, tables, kernels
        shapes = state_shapes(config.name, dense.shape, tables.shape)
        self.dense_state = zeros(shapes[0], torch.float32, dense.device) if shapes else None
        self.table_state = zeros(shapes[1], torch.float32, dense.device) if shapes else None
        # Rates live on the device, so that a captured step sees them change.
        self._full_rates = dense.new_tensor([config.lr, config.table_lr or config.lr])
        self._rates = torch.zeros_like(self._full_rates)
        self.average = torch.zeros_like(dense) if config.average else None
        """Of the dense weights. One of the tables would double their memory, and gains nothing."""
        self._average_rate = dense.new_zeros(())

    def initialize(self, batch_size: int) -> None:
        # A sample's gradient is divided by the batch size, and the accumulators hold squares.
        if self.table_state is not None:
            self.table_state.fill_(self.config.table_prior / batch_size**2)

    def schedule(self, step: int) -> None:
        if self.average is not None:
            self._average_rate.fill_(average_rate(step))
        torch.mul(self._full_rates, rate_factor(self.config, step), out=self._rates)

    def update(
        self, gradient: Tensor, row_gradients: Sequence[RowGradient], enabled: Tensor, key: Tensor
    ) -> None:
        """Applies one step's gradients, unless `enabled`, a flag on the device, is false."""
        config = self.config
        lr, table_lr = self._rates * enabled
        dense_name: OptimizerName = "sgd" if config.name == "sgd" else "adagrad"
        dense_rule = UpdateRule(dense_name, lr, config.weight_decay, key)
        self.kernels.update_dense(self.dense, self.dense_state, gradient, dense_rule)
        table_rule = UpdateRule(config.name, table_lr, config.table_weight_decay, key)
        for row_gradient in row_gradients:
            self.kernels.update_rows(self.tables, self.table_state, row_gradient, table_rule)
        if self.average is not None:
            self.average.lerp_(self.dense, self._average_rate)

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
