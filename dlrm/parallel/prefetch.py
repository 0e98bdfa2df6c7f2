"""Brings batches to a GPU ahead of need, so that copies overlap the steps before them."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from dlrm.batch import Batch
from dlrm.parallel.streams import side_stream

MAX_QUEUED = 3
"""How many batches' work the host may queue up. Each holds its memory until the GPU is done."""

Prepare = Callable[[Iterable[Batch]], Iterator[Any]]


def prefetch(
    batches: Iterable[Batch], device: torch.device, prepare: Prepare = iter
) -> Iterator[Any]:
    """The host's `batches` in order, each ready for use on the device's current stream.

    `prepare` gets them on the device, and yields things with `tensors()`. It runs ahead too.
    """
    return _prefetched(batches, device, prepare) if device.type == "cuda" else prepare(batches)


def _prefetched(batches: Iterable[Batch], device: torch.device, prepare: Prepare) -> Iterator[Any]:
    side = side_stream(device, "prefetch")
    prepared = prepare(_sent(batch, device) for batch in batches)

    def advance() -> tuple[Any, torch.cuda.Event]:
        with torch.cuda.stream(side):
            return next(prepared, None), side.record_event()

    queued: deque[torch.cuda.Event] = deque()
    coming = advance()
    while coming[0] is not None:
        (batch, arrived), coming = coming, advance()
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


def _sent(batch: Batch, device: torch.device) -> Batch:
    if not batch.dense.is_cpu:
        return batch
    return batch.trimmed().map(lambda tensor: _pinned(tensor).to(device, non_blocking=True))


def _pinned(tensor: Tensor) -> Tensor:
    # Torch caches pinned blocks, and reuses one only after the copy out of it has ended.
    return torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True).copy_(tensor)
