"""A checkpoint's model, ready to score."""

from typing import Literal

import torch
from torch import nn

from dlrm.batch import InputShape
from dlrm.checkpoint import Checkpoint
from dlrm.config import Config, load_config
from dlrm.errors import DlrmError
from dlrm.inference.scorer import quantize
from dlrm.model import DLRM

Quantization = Literal["int8"] | None


def scoring_config(checkpoint: Checkpoint) -> Config:
    """The run's settings, without its choice of hardware."""
    hardware = {"kernels": "auto", "tables.placement": "auto", "device": "auto", "devices": None}
    return load_config(checkpoint.config(), hardware)


def load_model(
    checkpoint: Checkpoint,
    shape: InputShape,
    config: Config,
    device: torch.device,
    quantization: Quantization = None,
) -> DLRM:
    """On a CPU the tables stay mapped from their file, and rows are read as they are needed."""
    model, file = DLRM.unallocated(shape, config), checkpoint.tensors("weights")
    for name, parameter in model.dense_parameters().items():
        layer, _, key = name.rpartition("/")
        weight = nn.Parameter(file.map(name, parameter.shape).clone())
        setattr(model.named_layers()[layer], key, weight)
    tables = model.tables.weight
    if shape.tables:
        mapped = file.map(f"tables/{shape.tables[0].name}", tables.shape)
    else:
        mapped = torch.empty(tables.shape, dtype=tables.dtype)
    model.tables.weight = nn.Parameter(mapped)
    try:
        if quantization == "int8":
            quantize(model, device)
        elif quantization is not None:
            raise DlrmError(f"quantize takes int8, not {quantization!r}")
        return model.to(device).eval()
    except torch.OutOfMemoryError:
        raise DlrmError(
            f"the model does not fit on {device}: use --quantize int8, more --devices, "
            "or --device cpu"
        ) from None
