"""A GPU's side streams."""

import functools
from collections.abc import Callable
from typing import Literal, TypeVar

import torch

T = TypeVar("T")


@functools.cache
def side_stream(
    device: torch.device, purpose: Literal["capture", "prefetch", "beside"]
) -> torch.cuda.Stream:
    # One of each for the process, since each stream gets its own cached memory.
    return torch.cuda.Stream(device)


def beside(work: Callable[[], T], device: torch.device) -> Callable[[], T]:
    """Starts `work` beside the current stream, and returns what joins it. A graph can hold both."""
    if device.type != "cuda":
        return work
    current, side = torch.cuda.current_stream(device), side_stream(device, "beside")
    side.wait_stream(current)
    with torch.cuda.stream(side):
        result = work()

    def join(_inputs: object = work) -> T:  # Freed sooner, their memory could be overwritten.
        current.wait_stream(side)
        return result

    return join
