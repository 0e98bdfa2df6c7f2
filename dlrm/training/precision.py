"""What a model computes in while it trains."""

import torch

from dlrm.config import Config
from dlrm.kernels import kernel_name
from dlrm.model import checked_dtype


def compute_dtype(config: Config, device: torch.device) -> torch.dtype:
    precision = config.training.precision
    if precision == "auto":
        has_bf16 = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)
        precision = "bf16" if has_bf16 else "fp32"
    return checked_dtype(precision, kernel_name(config.kernels, device.type))
