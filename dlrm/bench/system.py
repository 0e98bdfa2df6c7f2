"""The interface of a system under test: our trainer or a peer."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dlrm.batch import Batch
from dlrm.bench.plan import Mode


class UnsupportedError(Exception):
    """A peer cannot run this model or this case. The benchmark says so and goes on without it."""


class Work(NamedTuple):
    batch: Batch
    """The batch in the system's own layout. The conversion is not timed."""
    run: Callable[[Any], Tensor]
    """One step on that batch, as `feed` gives it. Scoring returns this device's share."""


class System(ABC):
    name: str
    dtype = torch.float32
    """What a peer's next `work` computes in."""

    def variants(self, mode: Mode) -> tuple[str | None, ...]:
        """Modes such as eager and compiled. All are timed, and the fastest is reported."""
        return (None,)

    @abstractmethod
    def work(self, mode: Mode, batch: Batch, variant: str | None = None) -> Work:
        """One step's work on a global batch."""

    def feed(self, mode: Mode, batches: Sequence[Batch]) -> Iterable[Any]:
        """What to run for each of the works' batches. Taking each item is timed with its step."""
        return batches

    def close(self) -> None:  # noqa: B027
        """Releases process-wide state, such as a process group."""
