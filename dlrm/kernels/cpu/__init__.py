"""The kernel set for CPUs."""

from dlrm.kernels.reference import (
    dropout,
    group,
    interact,
    interact_backward,
    linear,
    linear_backward,
    locate,
    lookup,
    sum_rows,
    update_dense,
    update_rows,
)

__all__ = [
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
