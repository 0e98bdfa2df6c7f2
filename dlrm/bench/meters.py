"""Measures time and peak memory on a CPU or a GPU."""

import ctypes
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch

from dlrm.batch import Batch
from dlrm.bench.system import Work
from dlrm.memory.capacity import read_counters
from dlrm.parallel.world import World

_STATUS, _CLEAR_PEAK = Path("/proc/self/status"), Path("/proc/self/clear_refs")


class StepTime(NamedTuple):
    total_ms: float
    data_ms: float
    communication_ms: float
    bytes_sent: int


class TimedWorld(World):
    """A world that times steps, and how long its device waits in collectives during each.

    On a GPU the timestamps are CUDA events, so the host synchronizes only before and after a trial.
    """

    def __init__(self, world: World) -> None:
        vars(self).update(vars(world))
        self._waits: list[tuple[Any, Any]] = []

    def time(
        self, works: Sequence[Work], feed: Callable[[list[Batch]], Iterable[Any]]
    ) -> list[StepTime]:
        """Runs each work on its batch, once all devices are ready."""
        self._synchronize()
        batches = feed([work.batch for work in works])
        self._synchronize()
        self.all_reduce_max()
        timestamps, sent, start = [], self.bytes_sent, self._now()
        for work, batch in zip(works, batches, strict=True):
            arrived, self._waits = self._now(), []  # Routing counts as waiting for data.
            work.run(batch)
            end = self._now()
            timestamps.append((start, arrived, end, self._waits, self.bytes_sent - sent))
            self._waits, sent, start = [], self.bytes_sent, end
        self._synchronize()
        return [
            StepTime(_ms(start, end), _ms(start, arrived), sum(_ms(*wait) for wait in waits), sent)
            for start, arrived, end, waits, sent in timestamps
        ]

    @contextmanager
    def _communicating(self) -> Iterator[None]:
        start = self._now()
        with super()._communicating():
            yield
        self._waits.append((start, self._now()))

    def _now(self) -> Any:
        if self.device.type != "cuda":
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream(self.device))
        return event

    def _synchronize(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)


def _ms(start: Any, end: Any) -> float:
    return (end - start) * 1000 if isinstance(start, float) else start.elapsed_time(end)


class MemoryMeter:
    """One system's memory in a process that holds several: the growth inside `measuring`."""

    def __init__(self, device: torch.device) -> None:
        self.device, self._retained_bytes = device, 0
        self.peak_bytes: int | None = None
        """The peak during the last `measuring`. None on a CPU outside Linux."""

    @contextmanager
    def measuring(self) -> Iterator[None]:
        if self.device.type != "cuda" and not _CLEAR_PEAK.exists():
            yield
            return
        before, _ = self._current_and_peak()
        if self.device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(self.device)
        else:
            _CLEAR_PEAK.write_text("5")  # Resets VmHWM, the peak resident size.
        yield
        after, peak = self._current_and_peak()
        self.peak_bytes = max(self._retained_bytes + peak - before, 0)
        self._retained_bytes += after - before

    def _current_and_peak(self) -> tuple[int, int]:
        if self.device.type == "cuda":
            cuda, device = torch.cuda, self.device
            return cuda.memory_allocated(device), cuda.max_memory_allocated(device)
        # glibc keeps freed pages, which would count for one system and be used by the next.
        if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
            trim(0)
        kilobytes = read_counters(_STATUS)
        return kilobytes["VmRSS"] * 1024, kilobytes["VmHWM"] * 1024
