"""The optimizer, its rules and its schedule."""

from dlrm.optim.optimizer import Optimizer
from dlrm.optim.rules import RULES, state_shapes
from dlrm.optim.schedule import rate_factor

__all__ = ["RULES", "Optimizer", "rate_factor", "state_shapes"]
