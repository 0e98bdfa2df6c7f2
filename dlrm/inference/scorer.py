"""Scores encoded batches on one device."""

import threading

import torch
from torch import Tensor, nn

from dlrm.batch import Batch
from dlrm.config import Precision
from dlrm.kernels import kernel_name
from dlrm.kernels.allocation import zeros
from dlrm.model import DLRM, checked_dtype
from dlrm.parallel.graphs import replayed
from dlrm.parallel.world import World

_QUANTIZED_AT_ONCE = 1 << 20
_graphs_in_use = threading.Lock()
"""One for all models, since they capture on the same stream."""


class Scorer:
    """Turns batches that are on the model's device into probabilities. Safe across threads."""

    def __init__(self, model: DLRM, precision: Precision = "fp32") -> None:
        self.model, self.device = model.eval(), model.tables.weight.device
        kernels = kernel_name(model.config.kernels, self.device.type)
        model.compute_dtype = checked_dtype(precision, kernels)
        self._replayed = replayed(self._forward, World(self.device), kernels)
        self._recording_in_use = threading.Lock()

    def __call__(self, batch: Batch) -> Tensor:
        return self.logits(batch).sigmoid_()

    def logits(self, batch: Batch) -> Tensor:
        with torch.no_grad():
            if self.device.type == "cuda":
                with _graphs_in_use, torch.cuda.device(self.device):
                    return self._replayed(batch).clone()
            # A CPU has room for several threads' work, so none of them waits for the recording.
            if not self._recording_in_use.acquire(blocking=False):
                return self._forward(batch)
            try:
                return self._replayed(batch).clone()
            finally:
                self._recording_in_use.release()

    def _forward(self, batch: Batch) -> Tensor:
        return self.model.forward(batch.dense, batch.ids, batch.offsets)


def quantize(model: DLRM, device: torch.device | None = None) -> None:
    """Replaces the tables by int8 ones with a scale per row, on `device` or where they are."""
    weight = model.tables.weight.detach()
    device = device or weight.device
    quantized = zeros(weight.shape, torch.int8, device)
    scales = zeros(weight.shape[:1], torch.float32, device)
    block_rows = max(_QUANTIZED_AT_ONCE // model.tables.dim, 1)
    for start in range(0, len(weight), block_rows):
        rows = slice(start, start + block_rows)
        block = weight[rows].to(device).float()
        scales[rows] = (block.abs().amax(1) / 127).clamp(min=torch.finfo(torch.float32).tiny)
        quantized[rows] = (block / scales[rows, None]).round()
    model.tables.weight = nn.Parameter(quantized, requires_grad=False)
    model.tables.scales = scales
