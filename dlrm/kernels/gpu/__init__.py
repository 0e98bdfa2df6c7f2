"""The kernels for GPUs: Triton, and cuBLAS for the layers' products.

None reads a value back to the host or has a shape that depends on data, so a step can be captured.
None adds floats atomically, so a step repeats bit for bit.
"""

from dlrm.kernels.gpu.attention import attend, attend_backward
from dlrm.kernels.gpu.dropout import dropout
from dlrm.kernels.gpu.embedding_bag import locate, lookup
from dlrm.kernels.gpu.grouping import group
from dlrm.kernels.gpu.interaction import interact, interact_backward
from dlrm.kernels.gpu.layers import cast_parameters, linear, linear_backward
from dlrm.kernels.gpu.optimizers import sum_rows, update_dense, update_rows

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
