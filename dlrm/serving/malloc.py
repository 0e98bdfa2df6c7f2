"""Tells glibc when to keep freed pages and when to return them. Other C libraries need neither."""

import ctypes
import platform

_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_KEPT_BYTES = 16 << 20


def keep_freed_pages() -> None:
    """Otherwise each large request faults its temporary tensors' pages in again."""
    if _GLIBC:
        _GLIBC.mallopt(_M_MMAP_THRESHOLD, _KEPT_BYTES // 4)
        _GLIBC.mallopt(_M_TRIM_THRESHOLD, _KEPT_BYTES)


def return_freed_pages() -> None:
    if _GLIBC:
        _GLIBC.malloc_trim(0)
