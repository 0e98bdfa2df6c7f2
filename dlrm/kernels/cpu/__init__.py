"""The kernel set for CPUs, compiled by Numba."""

from dlrm.kernels.cpu.attention import attend, attend_backward
from dlrm.kernels.cpu.dropout import dropout
from dlrm.kernels.cpu.embedding_bag import locate, lookup
from dlrm.kernels.cpu.grouping import group
from dlrm.kernels.cpu.interaction import interact, interact_backward
from dlrm.kernels.cpu.layers import cast_parameters, linear, linear_backward
from dlrm.kernels.cpu.optimizers import sum_rows, update_dense, update_rows

__all__ = [
    "attend",
    "attend_backward",
    "cast_parameters",
    "dropout",
    "group",
    "interact",
    "interact_backward",
    "linear",
    "linear_backward",
    "locate",
    "lookup",
    "sum_rows",
    "update_dense",
    "update_rows",
]
