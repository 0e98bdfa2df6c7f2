"""This process's place among the devices, and the collectives between them."""

import functools
import json
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from dlrm.batch import Batch, Place
from dlrm.errors import DlrmError

T = TypeVar("T")
Action = Callable[[], object]
Reduction = Callable[..., Tensor]

_REDUCE_OPS: dict[Reduction, Any] = {torch.add: dist.ReduceOp.SUM, torch.maximum: dist.ReduceOp.MAX}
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

    @property
    def share(self) -> Callable[[int], slice] | None:
        """What tells a loader which rows to read. A lone device reads them all."""
        return self.local_slice if self.size > 1 else None

    def share_of(self, batch: Batch) -> Batch:
        """This device's part of a global batch, with none of the others' ids."""
        if self.size == 1 and not self.connected:
            return batch
        mine = self.local_slice(len(batch))
        return replace(batch[mine].trimmed(), place=Place(mine.start, len(batch)))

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

    def all_reduce(self, tensor: Tensor, reduction: Reduction = torch.add) -> None:
        """Sums `tensor` over the devices in place, or with `torch.maximum` takes the highest."""
        if self.connected and tensor.numel():
            self.outside_graph(lambda: self._start_all_reduce(tensor, reduction)())

    def all_reduce_async(self, tensor: Tensor, reduction: Reduction = torch.add) -> Action:
        """Starts `all_reduce`, and returns what waits for it."""
        if not (self.connected and tensor.numel()):
            return lambda: None
        waits: list[Action] = []
        self.outside_graph(lambda: waits.append(self._start_all_reduce(tensor, reduction)))
        return lambda: self.outside_graph(lambda: waits.pop()())

    def all_to_all_async(
        self, sent: Tensor, sizes: list[int] | None, received: Tensor, counts: list[int] | None
    ) -> Action:
        """Sends `sizes[r]` rows to each rank `r` and gets `counts[r]`, by default one of each."""
        self.bytes_sent += sent.nbytes - (sizes[self.rank] if sizes else 1) * sent[:1].nbytes
        return self._start(lambda: self._all_to_all(sent, sizes, received, counts))

    def all_gather_rows(self, rows: Tensor, counts: list[int] | None = None) -> Tensor:
        """Every device's `rows` end to end. Without `counts`, the hosts exchange those first."""
        if not self.connected:
            return rows
        counts = counts or self.all_gather(len(rows))
        gathered = rows.new_empty(sum(counts), *rows.shape[1:])
        sent = torch.cat([rows] * self.size)
        self.all_to_all_async(sent, [len(rows)] * self.size, gathered, counts)()
        return gathered

    def read_async(self, tensor: Tensor, wait: Action = lambda: None) -> Callable[[], Any]:
        """Starts to copy what `wait` completes to the host, and returns what gives its `tolist`.

        On a GPU that waits for the work which is queued now, and for none that follows.
        """
        if not tensor.is_cuda:
            return lambda: (wait(), tensor.tolist())[1]
        wait()
        copy = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True)
        copy.copy_(tensor, non_blocking=True)
        arrived = torch.cuda.current_stream(tensor.device).record_event()
        return lambda: (arrived.synchronize(), copy.tolist())[1]

    def all_gather(self, value: T) -> list[T]:
        """Every rank's `value`, on every rank. It travels between the hosts as JSON."""
        if not self.connected:
            return [value]
        text = json.dumps(value).encode()
        sizes = self._swap_on_hosts(len(text))
        sent = torch.frombuffer(bytearray(text * self.size), dtype=torch.uint8)
        texts = sent.new_empty(sum(sizes))
        with self._communicating():
            dist.all_to_all_single(texts, sent, sizes, [len(text)] * self.size, self._host_group)
        return [json.loads(part.numpy().tobytes()) for part in texts.split(sizes)]

    def broadcast(self, value: T | None) -> T:
        """The leader's `value`, on every rank."""
        leaders = self.all_gather(value if self.is_leader else None)[0]
        assert leaders is not None
        return leaders

    def all_reduce_max(self, vote: int = 0) -> int:
        """The highest of the ranks' votes. It waits for them all, but never for a GPU."""
        return max(self._swap_on_hosts(vote)) if self.connected else vote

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

    def _swap_on_hosts(self, number: int) -> list[int]:
        mine, numbers = torch.full((2, self.size), int(number))
        with self._communicating():  # One hop, where an all-gather would go round the ring.
            dist.all_to_all_single(numbers, mine, group=self._host_group)
        return numbers.tolist()

    def _start(self, collective: Callable[[], Action]) -> Action:
        with self._communicating():
            wait = collective()

        def finish() -> None:
            with self._communicating():
                wait()

        return finish

    def _start_all_reduce(self, tensor: Tensor, reduction: Reduction) -> Action:
        self.bytes_sent += tensor.nbytes
        start = self._all_reduce_on_cpus if tensor.is_cpu else self._all_reduce
        return self._start(lambda: start(tensor, reduction))

    def _all_to_all(
        self, sent: Tensor, sizes: list[int] | None, received: Tensor, counts: list[int] | None
    ) -> Action:
        return dist.all_to_all_single(received, sent, counts, sizes, async_op=True).wait

    def _all_reduce(self, tensor: Tensor, reduction: Reduction) -> Action:
        return dist.all_reduce(tensor, _REDUCE_OPS[reduction], async_op=True).wait

    def _all_reduce_on_cpus(self, tensor: Tensor, reduction: Reduction) -> Action:
        """In one or two hops, where gloo's ring takes several for each rank."""
        flat = tensor.view(-1)
        if self.size == 2:  # A pair just swaps, since a + b is b + a to the bit.
            theirs, sizes = torch.empty_like(flat), [len(flat)] * 2
            sizes[self.rank] = 0
            swapped = self._all_to_all(flat, sizes, theirs, sizes)
            return lambda: (swapped(), reduction(flat, theirs, out=flat))
        sizes = [len(part) for part in flat.tensor_split(self.size)]
        parts, mine = flat.new_empty(self.size, sizes[self.rank]), [sizes[self.rank]] * self.size
        scattered = self._all_to_all(flat, sizes, parts.view(-1), mine)

        def gather() -> None:
            scattered()
            parts.copy_(functools.reduce(reduction, parts).clone())
            self._all_to_all(parts.view(-1), mine, flat, sizes)()

        return gather

    @contextmanager
    def _communicating(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            raise LostPeerError(f"rank {self.rank} lost the other devices: {error}") from error


def device_scope(device_type: str, rank: int, devices: int) -> str:
    return "" if devices == 1 else f"{'gpu' if device_type == 'cuda' else 'cpu'}_{rank}/"
