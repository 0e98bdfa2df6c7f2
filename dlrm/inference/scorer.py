"""Scores encoded batches on one device."""

import threading
from collections.abc import Callable
from contextlib import nullcontext
from contextvars import Context

import torch
from torch import Tensor

from dlrm.batch import Batch
from dlrm.config import Precision
from dlrm.kernels.allocation import zeros
from dlrm.model import Model, compute_dtype
from dlrm.model.mlp import constant_casts
from dlrm.parallel.graphs import replayed
from dlrm.parallel.world import World

_QUANTIZED_AT_ONCE = 1 << 20
_graphs_in_use = threading.Lock()
"""One for all models, since they capture on the same stream."""


class Scorer:
    """Turns batches that are on the model's device into probabilities. Safe across threads."""

    def __init__(self, model: Model, precision: Precision = "fp32") -> None:
        self.model, self.device = model.eval(), model.tables.weight.device
        self._precision, self._replayable = precision, model.replayable
        model.compute_dtype = compute_dtype(precision, model.config.kernels, self.device)
        self._in_use = _graphs_in_use if self.device.type == "cuda" else threading.Lock()
        self._reset_replay()

    def __reduce__(self) -> tuple[object, ...]:
        """A copy makes its own lock and recordings."""
        return Scorer, (self.model, self._precision)

    def __call__(self, batch: Batch) -> Tensor:
        return self.logits(batch).sigmoid_()

    def logits(self, batch: Batch) -> Tensor:
        on_gpu = self.device.type == "cuda"
        on_device = torch.cuda.device(self.device) if on_gpu else nullcontext()
        with torch.no_grad(), on_device:
            self.model.check(batch)
            batch = self.model.split_if_ragged(batch)
            replayable = self._replayable and self.model.can_replay(batch)
            # On a CPU, a thread that finds the recording in use runs eagerly instead of waiting.
            if not (replayable and self._in_use.acquire(blocking=on_gpu)):
                return self.model.score(batch).clone()
            try:
                if self._fingerprint() != self._recorded_fingerprint:
                    self._reset_replay()
                logits = self._replayed(batch)
                return (logits if logits.shape[0] == len(batch) else logits[: len(batch)]).clone()
            finally:
                self._in_use.release()

    def _reset_replay(self) -> None:
        layers = list(self.model.modules())
        self._children = [layer._modules for layer in layers if layer._modules]
        self._tensors = [d for layer in layers for d in (layer._parameters, layer._buffers) if d]
        self._hooks = [
            d for layer in layers for d in (layer._forward_hooks, layer._forward_pre_hooks)
        ]
        self._recorded_fingerprint = self._fingerprint()
        self._replayed: Callable[[Batch], Tensor] = self.model.score
        if self.model.replayable and not (any(self._hooks) or self.model.training):
            constant, kernels = Context(), self.model.config.kernels
            constant.run(constant_casts.set, {})

            def forward(batch: Batch) -> Tensor:
                return constant.run(self.model.score, batch)

            self._replayed = replayed(forward, World(self.device), kernels, padded=True)

    def _fingerprint(self) -> tuple[object, ...]:
        """Changes when the caller alters the model's mode, hooks, layers or tensors."""
        tensors = [t for tensors in self._tensors for t in tensors.values() if t is not None]
        is_cast = self.model.compute_dtype != torch.float32
        return (
            self.model.training,
            any(self._hooks),
            [child for children in self._children for child in children.values()],
            [tensor.data_ptr() for tensor in tensors],
            is_cast and [tensor.is_inference() or tensor._version for tensor in tensors],
        )


def quantize(model: Model, device: torch.device | None = None) -> None:
    """Replaces the tables by int8 ones with a scale per row, on `device` or where they are."""
    for matrix in model.matrices:
        weight = matrix.weight.detach()
        quantized = zeros(weight.shape, torch.int8, device or weight.device)
        scales = zeros(weight.shape[:1], torch.float32, quantized.device)
        block_rows = max(_QUANTIZED_AT_ONCE // matrix.dim, 1)
        for start in range(0, len(weight), block_rows):
            rows = slice(start, start + block_rows)
            block = weight[rows].to(quantized.device).float()
            scales[rows] = (block.abs().amax(1) / 127).clamp(min=torch.finfo(torch.float32).tiny)
            quantized[rows] = (block / scales[rows, None]).round()
        matrix.set_weight(quantized, requires_grad=False)
        matrix.scales = scales
