"""This process's place among the devices, and the collectives between them."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from dlrm.errors import DlrmError

T = TypeVar("T")
Action = Callable[[], object]

_HEARTBEAT_SECONDS = 0.2


class LostPeerError(DlrmError):
    """Another device died or stalled. Its own error, if it left one, is the one to show."""


class World:
    """One of `size` processes, each with a device. Alone, every collective is free."""

    def __init__(
        self,
        device: torch.device,
        rank: int = 0,
        size: int = 1,
        host_group: dist.ProcessGroup | None = None,
    ) -> None:
        self.device, self.rank, self.size = device, rank, size
        self.local_size = size
        """How many of the ranks are on this host."""
        self.is_leader = rank == 0
        self.connected = host_group is not None
        self.bytes_sent = 0
        """The payload handed to gradient and row collectives so far."""
        self.outside_graph: Callable[[Action], object] = lambda action: action()
        """Runs what a recorded step cannot hold. A capture replaces it, to cut the record there."""
        self._host_group = host_group
        self._pending: list[Action] = []

    def scope(self, rank: int | None = None) -> str:
        """The prefix of a device's layer names, such as `gpu_1/`. A lone device has none."""
        return device_scope(self.device.type, self.rank if rank is None else rank, self.size)

    def share(self, samples: int) -> slice:
        """This device's part of a global batch. Parts may be uneven or empty."""
        return slice(samples * self.rank // self.size, samples * (self.rank + 1) // self.size)

    def start_sum(self, tensor: Tensor, rows: Callable[[], int] | None = None) -> None:
        """Starts to all-reduce `tensor`, or its first `rows()` rows, in place."""

        def start() -> None:
            part = tensor if rows is None else tensor[: rows()]
            self.bytes_sent += part.nbytes
            with self._communicating():
                self._pending.append(self._all_reduce(part))

        if self.connected:
            self.outside_graph(start)

    def finish_sums(self) -> None:
        def finish() -> None:
            with self._communicating():
                while self._pending:
                    self._pending.pop(0)()

        if self.connected:
            self.outside_graph(finish)

    def all_to_all(
        self, sent: Tensor, sizes: Sequence[int], received: Tensor, counts: Sequence[int]
    ) -> None:
        """Sends `sizes[r]` rows of `sent` to each rank `r`, and gets `counts[r]` from it."""
        self.bytes_sent += sent.nbytes - sizes[self.rank] * sent[:1].nbytes
        with self._communicating():
            dist.all_to_all_single(received, sent, list(counts), list(sizes))

    def gather(self, value: T) -> list[T]:
        """Every rank's `value`, on every rank."""
        values: list[Any] = [value] * self.size
        if self.connected:
            with self._communicating():
                dist.all_gather_object(values, value, self._host_group)
        return values

    def from_leader(self, value: T | None) -> T:
        leaders = self.gather(value)[0]
        assert leaders is not None
        return leaders

    def highest(self, vote: int = 0) -> int:
        """The highest of the ranks' votes. It waits for them all, but never for a GPU."""
        if not self.connected:
            return vote
        mine, votes = torch.full((2, self.size), int(vote))
        with self._communicating():  # One hop, where an all-reduce would go round the ring.
            dist.all_to_all_single(votes, mine, group=self._host_group)
        return max(votes.tolist())

    @contextmanager
    def taking_long(self) -> Iterator[None]:
        """Work that each rank may take any time over. A heartbeat tells it from a stall."""
        if not self.connected:
            yield
            return
        done, failed = threading.Event(), threading.Event()
        failures: list[LostPeerError] = []

        def beat() -> None:
            try:
                while not failed.is_set() and self.highest(not done.wait(_HEARTBEAT_SECONDS)):
                    pass
            except LostPeerError as error:
                failures.append(error)

        heart = threading.Thread(target=beat, daemon=True)
        heart.start()
        try:
            yield
        except BaseException:
            failed.set()  # The others must not be kept waiting for a rank that has given up.
            raise
        done.set()
        heart.join()
        if failures:
            raise failures[0]

    def _all_reduce(self, tensor: Tensor) -> Action:
        """Starts the sum, and returns what waits for it."""
        if self.size != 2 or tensor.is_cuda:
            return dist.all_reduce(tensor, async_op=True).wait
        # A pair just swaps: gloo's ring takes several round trips, and a + b is b + a to the bit.
        theirs, sizes = torch.empty_like(tensor), [len(tensor)] * 2
        sizes[self.rank] = 0
        swap = dist.all_to_all_single(theirs, tensor, sizes, sizes, async_op=True)
        return lambda: (swap.wait(), tensor.add_(theirs))

    @contextmanager
    def _communicating(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            raise LostPeerError(f"rank {self.rank} lost the other devices: {error}") from error


def device_scope(device_type: str, rank: int, devices: int) -> str:
    return "" if devices == 1 else f"{'gpu' if device_type == 'cuda' else 'cpu'}_{rank}/"
