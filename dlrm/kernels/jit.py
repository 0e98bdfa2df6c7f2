"""Numba's on-disk cache, where there is a folder to write it to, and a note when it misses."""

import functools
from collections.abc import Callable
from typing import Any

from numba.core import event

from dlrm.notes import log


def cached(jit: Callable[..., Any], *arguments: Any, **options: Any) -> Callable[[Any], Any]:
    """`jit(*arguments, cache=True, **options)`, where `jit` is Numba's `njit` or `cfunc`.

    With a read-only install and a read-only home, it compiles without the cache and warns once.
    """

    def decorate(function: Any) -> Any:
        try:
            return jit(*arguments, cache=True, **options)(function)
        except RuntimeError:  # Numba has no narrower type for it. Any other cause raises again.
            uncached = jit(*arguments, **options)(function)
            _warn_once()
            return uncached

    return decorate


@functools.cache
def _warn_once() -> None:
    log.warning("kernels will compile on every run: point NUMBA_CACHE_DIR at a writable folder")


class _CompileNote(event.Listener):
    """Says once why the program is slow to start. Loading from the cache raises no event."""

    said = False

    def on_start(self, started: event.Event) -> None:
        if not self.said and str(started.data["dispatcher"].py_func.__module__).startswith("dlrm."):
            self.said = True
            log.info("compiling kernels for this CPU, which takes some seconds the first time")

    def on_end(self, ended: event.Event) -> None:
        pass


event.register("numba:compile", _CompileNote())
