"""Work done ahead of its consumer. Arrow, NumPy and the kernels all release the GIL."""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


def cores() -> int:
    usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(usable or 1, 16)


def map_ahead(
    work: Callable[[Item], Result], items: Iterable[Item], threads: int | None = None
) -> Generator[Result, None, None]:
    """`map`, in order and a few items ahead, on threads that end when it is closed."""
    threads = threads or cores()
    pending: deque[Future[Result]] = deque()
    pool = ThreadPoolExecutor(threads, "dlrm-data")
    try:
        for item in items:
            pending.append(pool.submit(work, item))
            if len(pending) >= 3 * threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
