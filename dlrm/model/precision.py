"""Which dtype a model computes in."""

import itertools
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch
from torch import Tensor

from dlrm.config import Config, KernelName, load_config
from dlrm.errors import DlrmError
from dlrm.kernels import kernel_name
from dlrm.kernels.instructions import cpu_has_bf16

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}


_MIN_BF16_WEIGHTS, _MIN_BF16_BATCH = 2**18, 1024
"""Below these, the fp32 kernels, which skip zeros and convert nothing, are about as fast."""


def has_bf16(device: torch.device) -> bool:
    """Whether the device has instructions for it. A GPU that is only planned for does."""
    if device.type != "cuda":
        return cpu_has_bf16()
    return not torch.cuda.is_available() or torch.cuda.get_device_capability(device) >= (8, 0)


def compute_dtype(precision: str, kernels: KernelName, device: torch.device) -> torch.dtype:
    """The dtype that `precision` means here. An `auto` that is left unresolved is fp32 on a CPU."""
    on_gpu = device.type == "cuda"
    if precision == "auto":
        precision = "bf16" if on_gpu and has_bf16(device) else "fp32"
    if precision == "bf16" and on_gpu and not has_bf16(device):
        name = torch.cuda.get_device_name(device)
        raise DlrmError(f"{name} cannot compute in bf16, which needs sm_80 or later: use fp32")
    if precision not in DTYPES:
        raise DlrmError(f"precision is fp32 or bf16, not {precision!r}")
    kernel_name(kernels, device.type)  # Refuses kernels that the device cannot run.
    return DTYPES[precision]


def resolve_precision(config: Config, device: torch.device, saved: Config | None = None) -> Config:
    """`config` with `auto` decided. A run that resumes keeps the precision that it `saved`."""
    if config.training.precision != "auto":
        return config
    if saved is not None:
        return load_config(config, {"training.precision": saved.training.precision})
    is_faster = has_bf16(device) and (device.type == "cuda" or _gains_on_a_cpu(config))
    return load_config(config, {"training.precision": "bf16" if is_faster else "fp32"})


def _gains_on_a_cpu(config: Config) -> bool:
    """By the global batch, so that the number of devices does not change the arithmetic."""
    model, batch_size = config.model, config.training.batch_size or 0
    if model.network is not None or kernel_name(config.kernels, "cpu") != "numba":
        return False
    layers = *itertools.pairwise([*model.bottom, model.dim]), *itertools.pairwise(model.top)
    weights = sum(inputs * outputs for inputs, outputs in layers)
    return weights >= _MIN_BF16_WEIGHTS and batch_size >= _MIN_BF16_BATCH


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
