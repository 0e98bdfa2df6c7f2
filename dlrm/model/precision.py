"""Which dtype a model computes in."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch
from torch import Tensor

from dlrm.config import KernelName
from dlrm.errors import DlrmError
from dlrm.kernels import kernel_name

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}


def compute_dtype(precision: str, kernels: KernelName, device: torch.device) -> torch.dtype:
    """The dtype that `precision` means here. A GPU that is only planned for counts as recent."""
    on_gpu = device.type == "cuda"
    is_old = (
        on_gpu and torch.cuda.is_available() and torch.cuda.get_device_capability(device) < (8, 0)
    )
    if precision == "auto":
        precision = "bf16" if on_gpu and not is_old else "fp32"
    if precision == "bf16" and is_old:
        name = torch.cuda.get_device_name(device)
        raise DlrmError(f"{name} cannot compute in bf16, which needs sm_80 or later: use fp32")
    if precision not in DTYPES:
        raise DlrmError(f"precision is fp32 or bf16, not {precision!r}")
    if precision == "bf16" and kernel_name(kernels, device.type) == "numba":
        raise DlrmError("bf16 compute is for GPUs; to try it on a CPU, set kernels=reference")
    return DTYPES[precision]


def autocast(like: Tensor, dtype: torch.dtype) -> AbstractContextManager[object]:
    """Computes in `dtype` on the tensor's device, whatever autocast the caller has set."""
    enabled = dtype != torch.float32
    if not enabled and autocast_dtype(like) is None:
        return nullcontext()
    # Cached copies of the weights would outlive a graph's capture.
    return torch.autocast(_device_type(like), dtype if enabled else None, enabled, False)


def autocast_dtype(like: Tensor) -> torch.dtype | None:
    device = _device_type(like)
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None


def _device_type(tensor: Tensor) -> str:
    return "cuda" if tensor.is_cuda else "cpu"


@contextmanager
def float32_defaults() -> Iterator[None]:
    """Gradients on and new tensors in float32, whatever the calling program has chosen."""
    dtype = torch.get_default_dtype()
    torch.set_default_dtype(torch.float32)
    try:
        with torch.inference_mode(False), torch.enable_grad():
            yield
    finally:
        torch.set_default_dtype(dtype)
