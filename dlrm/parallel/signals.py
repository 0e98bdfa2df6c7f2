"""SIGTERM and Ctrl-C."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

STOP_SIGNALS = signal.SIGINT, signal.SIGTERM


@contextmanager
def on_stop_signals(handle: Callable[[int], object]) -> Iterator[None]:
    """Passes each stop signal's number to `handle`. Only the main thread can take signals."""
    numbers = STOP_SIGNALS if threading.current_thread() is threading.main_thread() else ()
    previous = [signal.signal(number, lambda got, _: handle(got)) for number in numbers]
    try:
        yield
    finally:
        for number, handler in zip(numbers, previous, strict=True):
            signal.signal(number, handler)
