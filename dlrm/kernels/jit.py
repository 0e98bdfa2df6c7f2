"""Numba's on-disk cache, where there is a folder to write it to."""

import functools
from collections.abc import Callable
from typing import Any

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
