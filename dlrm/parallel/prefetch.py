"""Brings batches to a GPU ahead of need, so that copies overlap the steps before them."""

import functools
from collections import deque
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from dlrm.batch import Batch

MAX_QUEUED = 3
"""How many batches' work the host may queue up. Each holds its memory until the GPU is done."""


def prefetch(batches: Iterable[Batch], device: torch.device) -> Iterator[Batch]:
    """The host's `batches` in order, each ready for use on the device's current stream."""
    return _prefetched(batches, device) if device.type == "cuda" else iter(batches)


def _prefetched(batches: Iterable[Batch], device: torch.device) -> Iterator[Batch]:
    sent = (_send(batch, device) for batch in batches)
    queued: deque[torch.cuda.Event] = deque()
    coming = next(sent, None)
    while coming is not None:
        (batch, arrived), coming = coming, next(sent, None)
        stream = torch.cuda.current_stream(device)
        stream.wait_event(arrived)
        for tensor in batch.tensors():
            if tensor is not None:
                # Or else a later copy could reuse the memory while this stream still reads it.
                tensor.record_stream(stream)
        yield batch
        queued.append(stream.record_event())
        if len(queued) > MAX_QUEUED:
            queued.popleft().synchronize()


def _send(batch: Batch, device: torch.device) -> tuple[Batch, torch.cuda.Event]:
    stream = _copy_stream(device)
    with torch.cuda.stream(stream):
        sent = batch.trimmed().map(lambda tensor: _pinned(tensor).to(device, non_blocking=True))
    return sent, stream.record_event()


def _pinned(tensor: Tensor) -> Tensor:
    # Torch caches pinned blocks, and reuses one only after the copy out of it has ended.
    return torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True).copy_(tensor)


@functools.cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
