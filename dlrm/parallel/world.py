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
        self.ask_launcher: Callable[[Any], Any] | None = None
        """Calls the `on_message` that was given to `launch`, in the process that gave it."""
        self.bytes_sent = 0
        """The payload handed to gradient and row collectives so far."""
        self._host_group = host_group
        self._cut_graph: Callable[[Action], object] | None = None

    def scope(self, rank: int | None = None) -> str:
        """The prefix of a device's layer names, such as `gpu_1/`. A lone device has none."""
        return device_scope(self.device.type, self.rank if rank is None else rank, self.size)

    def local_slice(self, samples: int) -> slice:
        """This device's part of a global batch. Parts may be uneven or empty."""
        return slice(samples * self.rank // self.size, samples * (self.rank + 1) // self.size)

    def outside_graph(self, action: Action) -> None:
        """Runs what a graph cannot hold: now, or during a capture between two of its segments."""
        if self._cut_graph is None:
            action()
        else:
            self._cut_graph(action)

    @contextmanager
    def capturing(self, cut_graph: Callable[[Action], object]) -> Iterator[None]:
        """Hands the actions of `outside_graph` to `cut_graph`, instead of running them."""
        self._cut_graph = cut_graph
        try:
            yield
        finally:
            self._cut_graph = None

    def all_reduce(self, tensor: Tensor, rows: Callable[[], int] | None = None) -> None:
        """Sums `tensor`, or its first `rows()` rows, over the devices in place."""
        if self.connected:
            self.outside_graph(lambda: self._start_sum(tensor[: rows()] if rows else tensor)())

    def all_reduce_async(self, tensor: Tensor) -> Action:
        """Starts `all_reduce`, and returns what waits for it."""
        if not self.connected:
            return lambda: None
        waits: list[Action] = []
        self.outside_graph(lambda: waits.append(self._start_sum(tensor)))
        return lambda: self.outside_graph(lambda: waits.pop()())

    def all_to_all(
        self, sent: Tensor, sizes: Sequence[int], received: Tensor, counts: Sequence[int]
    ) -> None:
        """Sends `sizes[r]` rows of `sent` to each rank `r`, and gets `counts[r]` from it."""
        self.bytes_sent += sent.nbytes - sizes[self.rank] * sent[:1].nbytes
        with self._communicating():
            dist.all_to_all_single(received, sent, list(counts), list(sizes))

    def all_gather(self, value: T) -> list[T]:
        """Every rank's `value`, on every rank."""
        values: list[Any] = [value] * self.size
        if self.connected:
            with self._communicating():
                dist.all_gather_object(values, value, self._host_group)
        return values

    def broadcast(self, value: T | None) -> T:
        """The leader's `value`, on every rank."""
        leaders = self.all_gather(value)[0]
        assert leaders is not None
        return leaders

    def all_reduce_max(self, vote: int = 0) -> int:
        """The highest of the ranks' votes. It waits for them all, but never for a GPU."""
        if not self.connected:
            return vote
        mine, votes = torch.full((2, self.size), int(vote))
        with self._communicating():  # One hop, where an all-reduce would go round the ring.
            dist.all_to_all_single(votes, mine, group=self._host_group)
        return max(votes.tolist())

    @contextmanager
    def heartbeat(self) -> Iterator[None]:
        """Surrounds slow work: the ranks go on answering each other, so it is not a stall."""
        if not self.connected:
            yield
            return
        done, failed = threading.Event(), threading.Event()
        failures: list[LostPeerError] = []

        def beat() -> None:
            try:
                while not failed.is_set() and self.all_reduce_max(
                    not done.wait(_HEARTBEAT_SECONDS)
                ):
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

    def _start_sum(self, tensor: Tensor) -> Action:
        self.bytes_sent += tensor.nbytes
        with self._communicating():
            wait = self._all_reduce(tensor)

        def finish() -> None:
            with self._communicating():
                wait()

        return finish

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
