"""The optimizers and their schedule."""

from dlrm.optim.optimizer import Optimizer, state_shapes
from dlrm.optim.schedule import rate_factor

__all__ = ["Optimizer", "rate_factor", "state_shapes"]
