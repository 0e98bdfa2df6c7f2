"""A checkpoint's model, ready to score."""

from typing import Literal

import torch

from dlrm.batch import InputShape
from dlrm.checkpoint import Checkpoint
from dlrm.config import Config, load_config
from dlrm.errors import DlrmError
from dlrm.inference.scorer import quantize
from dlrm.model import Model, NetworkClass
from dlrm.parallel.values import WholeValue

Quantization = Literal["int8"] | None


def scoring_config(checkpoint: Checkpoint) -> Config:
    """The run's settings, without its choice of hardware."""
    hardware = {"kernels": "auto", "tables.placement": "auto", "device": "auto", "devices": None}
    return load_config(checkpoint.config(), hardware)


@torch.inference_mode(False)
def load_model(
    checkpoint: Checkpoint,
    shape: InputShape,
    config: Config,
    device: torch.device,
    network: NetworkClass = None,
    quantization: Quantization = None,
) -> Model:
    """On a CPU the tables stay mapped from their file, and rows are read as they are needed."""
    model, file = Model(shape, config, network), checkpoint.tensors("weights")
    model.logit_shift = checkpoint.logit_shift
    values = {name: WholeValue(value) for name, value in model.named_values().items()}
    file.check(values)
    for name in model.network_state():
        file.read_into(name, values[name])
    for matrix in model.matrices:
        names = [f"tables/{name}" for name in matrix.spans]
        matrix.set_weight(
            file.map(names) if names else torch.empty_like(matrix.weight, device="cpu")
        )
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
