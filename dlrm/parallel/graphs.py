"""Replays a function of a batch from a recording, cut into segments around its collectives."""

import gc
import logging
import math
import operator
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor

from dlrm.batch import Batch, Place
from dlrm.config import KernelName
from dlrm.kernels import kernel_name
from dlrm.parallel.streams import side_stream
from dlrm.parallel.world import Action, World

T = TypeVar("T")
Shapes = tuple[tuple[tuple[tuple[int, ...], torch.dtype] | None, ...], Place | None]
Rooms = tuple[int, ...]
"""The size of each buffer of ragged ids."""

WARM_UP_CALLS = 2
"""A shape's first calls run eagerly: they compile kernels and set up cuBLAS and NCCL."""
MAX_SHAPES = 16
_MIN_IDS, _MIN_PADDED_SAMPLES = 1024, 64
_SMALL_SAMPLES, _SMALL_IDS = 2048, 1 << 17
"""The largest batch that a CPU replays. A larger one gains little, and would keep much memory."""
_MAX_CPU_SAMPLES = 4096
"""Over all recordings of one function, each of which keeps its own activations."""


def replayed(
    function: Callable[[Batch], T],
    world: World,
    kernels: KernelName = "auto",
    pool: Any = None,
    padded: bool = False,
) -> Callable[[Batch], T]:
    """`function`, replayed from one capture per batch shape: on a GPU, as CUDA graphs.

    It must read nothing back to the host, and whatever changes between calls must be in the batch
    or in a tensor that stays in place. What it returns is valid until the next call, of this
    or of any function with which it shares a `pool` from `torch.cuda.graph_pool_handle`.
    If `padded`, it may get more samples than the batch has, so that a few graphs serve all sizes.
    """
    kernels = kernel_name(kernels, world.device.type)
    if kernels == "triton" and world.device.type == "cuda":
        return Replayer(function, world, CudaRecorder(world.device, pool), padded=padded)
    if kernels != "numba":  # The reference reads values back, and the interpreter is Python.
        return function
    from dlrm.kernels.cpu.recording import CpuRecorder

    replayer = Replayer(function, world, CpuRecorder(), _MAX_CPU_SAMPLES)

    def call(batch: Batch) -> T:
        small = len(batch) <= _SMALL_SAMPLES and _id_count(batch) <= _SMALL_IDS
        return (replayer if small else function)(batch)

    return call


class Recorder(Protocol):
    def on_capture_stream(self) -> AbstractContextManager[None]: ...
    def capturing(self) -> AbstractContextManager[None]: ...
    def begin(self) -> None: ...
    def end(self) -> Action: ...


class CudaRecorder:
    """Records graphs that never run at the same time, and so can share their memory."""

    def __init__(self, device: torch.device, pool: Any = None) -> None:
        self._device = device
        self._pool = pool or torch.cuda.graph_pool_handle()

    @contextmanager
    def on_capture_stream(self) -> Iterator[None]:
        """Work on the capturing stream, in order with the current one, which cannot capture."""
        current = torch.cuda.current_stream(self._device)
        side = side_stream(self._device, "capture")
        side.wait_stream(current)
        try:
            with torch.cuda.stream(side):
                yield
        finally:
            current.wait_stream(side)

    @contextmanager
    def capturing(self) -> Iterator[None]:
        """Surrounds all the segments of one capture."""
        torch.cuda.synchronize(self._device)
        # Collecting some dead graph in mid-capture would invalidate the capture.
        gc.collect()
        # Destroying any graph frees its stream's cuBLAS workspaces, though other graphs use them
        # (pytorch#193402). So each capture gets new ones, which then lie in its own pool.
        torch._C._cuda_clearCublasWorkspaces()
        torch.cuda.empty_cache()
        try:
            with self.on_capture_stream():
                yield
        finally:
            torch._C._cuda_clearCublasWorkspaces()

    def begin(self) -> None:
        self._graph = torch.cuda.CUDAGraph()
        # The default mode forbids other threads' CUDA calls too, such as the NCCL watchdog's.
        self._graph.capture_begin(pool=self._pool, capture_error_mode="thread_local")

    def end(self) -> Action:
        """What replays the work since `begin`, none of which has run."""
        with warnings.catch_warnings():
            # Two collectives may follow each other with nothing in between.
            warnings.filterwarnings("ignore", "The CUDA Graph is empty")
            self._graph.capture_end()
        return self._graph.replay


class _Capture(NamedTuple, Generic[T]):
    inputs: Batch
    rooms: Rooms
    actions: list[Action]
    """Graph segments, and between them the collectives."""
    result: T


class Replayer(Generic[T]):
    """Each call has the effect of exactly one call of `function`."""

    def __init__(
        self,
        function: Callable[[Batch], T],
        world: World,
        recorder: Recorder,
        max_samples: float = math.inf,
        padded: bool = False,
    ) -> None:
        self._function, self._world, self._recorder = function, world, recorder
        self._samples_left, self._padded = max_samples, padded
        self._rooms: dict[Shapes, Rooms] = {}
        self._calls: Counter[tuple[Shapes, Rooms]] = Counter()
        self.captures: dict[Shapes, _Capture[T]] = {}

    def __call__(self, batch: Batch) -> T:
        # A split batch's bags are not laid out by sample, so samples cannot be added at the end.
        shapes, ids = _shapes(batch, self._padded and not batch.bags), _ragged_sizes(batch)
        capture = self.captures.get(shapes)
        if capture is None or any(map(operator.gt, ids, capture.rooms)):
            is_full = len(self.captures) == MAX_SHAPES or len(batch) > self._samples_left
            if capture is None and is_full:
                return self._function(batch)
            rooms = tuple(map(max, map(id_capacity, ids), self._rooms.get(shapes, ids)))
            self._rooms[shapes] = rooms
            self._calls[shapes, rooms] += 1
            inputs = _buffers(batch, shapes, rooms, self._world.device)
            if self._calls[shapes, rooms] <= WARM_UP_CALLS:
                # Padded like the capture, so that it compiles the very kernels that will be needed.
                _fill(inputs, batch)
                with self._recorder.on_capture_stream():
                    return self._function(inputs)
            # It replaces any capture with less room for ids, whose memory is then free.
            self.captures[shapes] = self._capture(inputs)
            self._samples_left -= 0 if capture else len(batch)
            if len(self.captures) == MAX_SHAPES and not capture:
                logging.getLogger("dlrm").info(
                    "%d batch shapes are replayed; any others will run eagerly", MAX_SHAPES
                )
        capture = self.captures[shapes]
        _fill(capture.inputs, batch)
        for action in capture.actions:
            action()
        return capture.result

    def _capture(self, inputs: Batch) -> _Capture[T]:
        recorder, world = self._recorder, self._world
        actions: list[Action] = []

        def cut(action: Action) -> None:
            actions.extend([recorder.end(), action])
            recorder.begin()

        with recorder.capturing():
            recorder.begin()
            try:
                with world.capturing(cut):
                    result = self._function(inputs)
            finally:
                actions.append(recorder.end())
        return _Capture(inputs, _ragged_sizes(inputs), actions, result)


def id_capacity(ids: int) -> int:
    """Room for ragged ids: one of four sizes per doubling, so under a quarter is padding."""
    step = max(1 << max(ids.bit_length() - 3, 0), _MIN_IDS)
    return max(ids + -ids % step, _MIN_IDS)


def _id_count(batch: Batch) -> int:
    return sum(ids.numel() for ids in (batch.ids, *batch.sequences, *(b.ids for b in batch.bags)))


def _ragged_sizes(batch: Batch) -> Rooms:
    every = [(batch.ids, batch.offsets), *(bags[:2] for bags in batch.bags)]
    return tuple(len(ids) for ids, offsets in every if offsets is not None)


def _shapes(batch: Batch, padded: bool) -> Shapes:
    """Ragged ids have a size of -1. If `padded`, samples count up to a power of two."""
    shapes = [None if t is None else (tuple(t.shape), t.dtype) for t in batch.tensors()]
    if padded and (samples := len(batch)):
        room = max(1 << (samples - 1).bit_length(), _MIN_PADDED_SAMPLES)
        shapes = [s and ((room, *s[0][1:]), s[1]) for s in shapes]
        for place, ids in enumerate(batch.sequences, -len(batch.sequences)):
            if len(ids) == 1:  # One that all samples share.
                shapes[place] = tuple(ids.shape), ids.dtype
        if batch.offsets is not None:
            shapes[2] = ((len(batch.offsets) - 1) // samples * room + 1,), batch.offsets.dtype
    if batch.offsets is not None:
        shapes[1] = (-1,), batch.ids.dtype
    for place, (ids, offsets, _) in enumerate(batch.bags, -len(batch.bags)):
        if offsets is not None:
            shapes[3 * place] = (-1,), ids.dtype
    return tuple(shapes), batch.place


@torch.inference_mode(False)
def _buffers(like: Batch, shapes: Shapes, rooms: Rooms, device: torch.device) -> Batch:
    present, ragged = filter(None, shapes[0]), iter(rooms)

    def buffer(_: Tensor) -> Tensor:
        shape, dtype = next(present)
        return torch.zeros((next(ragged),) if shape == (-1,) else shape, dtype=dtype, device=device)

    return like.map(buffer)


def _fill(inputs: Batch, batch: Batch) -> None:
    """Samples past the batch's keep an earlier batch's values, or with ragged bags are empty."""
    for buffer, tensor in zip(inputs.tensors(), batch.tensors(), strict=True):
        if buffer is not None and tensor is not None:
            (buffer if buffer.shape == tensor.shape else buffer[: len(tensor)]).copy_(tensor)
    if inputs.offsets is not None and batch.offsets is not None and len(batch) < len(inputs):
        inputs.offsets[len(batch.offsets) :] = batch.offsets[-1]
