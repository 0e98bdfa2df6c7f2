"""The hot operations: a plain torch reference, Numba for CPUs and Triton for GPUs."""

import functools
import importlib
from typing import cast

from dlrm.config import KernelName
from dlrm.errors import DlrmError
from dlrm.kernels.interface import Kernels, RowGradient, RowGroups, UpdateRule

__all__ = [
    "Kernels",
    "RowGradient",
    "RowGroups",
    "UpdateRule",
    "kernel_name",
    "kernels_for",
]

_MODULES = {"reference": "reference", "numba": "cpu", "triton": "gpu"}


def kernel_name(choice: KernelName, device_type: str) -> KernelName:
    """The kernel set that `choice` means on this type of device."""
    if choice == "auto":
        return "triton" if device_type == "cuda" else "numba"
    if choice == "numba" and device_type != "cpu":
        raise DlrmError("kernels=numba runs on CPUs only")
    return choice


@functools.cache
def kernels_for(choice: KernelName, device_type: str) -> Kernels:
    """The kernel set itself, imported on first use: Numba and Triton are slow to load."""
    name = kernel_name(choice, device_type)
    try:
        return cast(Kernels, importlib.import_module(f"{__name__}.{_MODULES[name]}"))
    except ModuleNotFoundError as error:
        raise DlrmError(
            f"the {name} kernels need {error.name}: install it, or set kernels=reference"
        ) from error
