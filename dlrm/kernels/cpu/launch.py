"""Compiles kernels with Numba, and runs them on torch's own threads.

Numba's thread pools would compete with torch's, and its arrays cost microseconds per argument. So a
kernel is a C function of raw addresses, which torch's OpenMP runtime calls on each thread.
"""

import ctypes
import functools
import hashlib
import os
import struct
import threading
from collections.abc import Callable
from pathlib import Path
from types import FunctionType
from typing import Any, TypeAlias

import numba
import torch
from llvmlite import binding
from numba import types

from dlrm.errors import DlrmError
from dlrm.kernels.jit import cached

Pointer: TypeAlias = Any
"""A tensor's first element, inside a kernel. None and empty tensors are null, and so false."""

Action = Callable[[], object]

Outcome = ctypes.c_int64
"""A number for a kernel to write, which is cheaper to make and to read than a tensor."""

_PARALLEL_WORK = 10_000
"""Below about this many nanoseconds of work, waking the other threads does not pay."""

_POINTEES = {
    torch.float32: types.float32,
    torch.bfloat16: types.uint16,
    torch.int8: types.int8,
    torch.int32: types.int32,
    torch.int64: types.int64,
}
_ARGUMENT_TYPES: dict[object, types.Type] = {
    **{dtype: types.CPointer(pointee) for dtype, pointee in _POINTEES.items()},
    int: types.int64,
    bool: types.int64,
    float: types.float64,
    Outcome: types.CPointer(types.int64),
}

_openmp = ctypes.CDLL(torch._C.__file__)
if not hasattr(_openmp, "GOMP_parallel"):
    raise DlrmError("the numba kernels need a torch built with OpenMP: set kernels=reference")
_run_on_team = ctypes.CFUNCTYPE(
    None, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_uint, ctypes.c_uint
)(("GOMP_parallel", _openmp))
# OpenMP's threads do not survive a fork, and a child that asked for them would wait for ever.
os.register_at_fork(after_in_child=lambda: torch.set_num_threads(1))


def _from_openmp(name: str, result: types.Type) -> Callable[[], int]:
    binding.add_symbol(f"dlrm_{name}", ctypes.cast(_openmp[name], ctypes.c_void_p).value)
    return types.ExternalFunction(f"dlrm_{name}", result())


thread = _from_openmp("omp_get_thread_num", types.int32)
threads = _from_openmp("omp_get_num_threads", types.int32)
barrier = _from_openmp("GOMP_barrier", types.void)

_OPTIONS = {"error_model": "numpy", "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
inlined = numba.njit(forceinline=True, **_OPTIONS)
"""Marks a function that kernels call."""


@inlined
def share(count: int) -> tuple[int, int]:
    """The start and the end of this thread's part of `count` things."""
    return count * thread() // threads(), count * (thread() + 1) // threads()


class _ThreadState(threading.local):
    recording: list[Action] | None = None
    """While this is a list, work is added to it instead of being done."""


thread_state = _ThreadState()


def in_turn(action: Action) -> None:
    """Does `action` after the kernels launched so far: now, or in every replay."""
    if thread_state.recording is None:
        action()
    else:
        thread_state.recording.append(action)


def _run_widely(address: int, packed: bytes, most_threads: int) -> None:
    # OpenMP ends the threads that a smaller team leaves out, so work takes one thread or all.
    _run_on_team(address, packed, min(torch.get_num_threads(), most_threads), 0)


class Kernel:
    """A function that every thread runs, compiled on first use for its tensors' dtypes.

    Call it with the nanoseconds that one thread would roughly take, then with its own arguments:
    tensors, numbers, None or an `Outcome`. It checks no bounds, so the caller vouches for shapes.
    """

    def __init__(self, body: Callable[..., None]) -> None:
        self._body = inlined(body)
        self._variants: dict[tuple[object, ...], tuple[Any, Any, struct.Struct]] = {}

    def __call__(self, work: int, *arguments: Any) -> None:
        kinds: list[object] = []
        values: list[float] = []
        for argument in arguments:
            kind = type(argument)
            if kind is int or kind is bool or kind is float:
                kinds.append(kind)
                values.append(argument)
            elif argument is None:
                kinds.append(torch.float32)
                values.append(0)
            elif kind is Outcome:
                kinds.append(kind)
                values.append(ctypes.addressof(argument))
            elif argument.is_cpu and argument.is_contiguous():
                kinds.append(argument.dtype)
                values.append(argument.data_ptr())
            else:
                raise ValueError("the numba kernels need contiguous tensors on the CPU")
        key = tuple(kinds)
        compiled, run_here, layout = self._variants.get(key) or self._compile(key)
        packed = layout.pack(*values)
        if work < _PARALLEL_WORK:
            launch = functools.partial(run_here, packed)
        else:
            launch = functools.partial(
                _run_widely, compiled.address, packed, torch.get_num_threads()
            )
        if thread_state.recording is not None:
            kept = [a.detach() if isinstance(a, torch.Tensor) else a for a in arguments]
            vars(launch)["memory"] = kept
        in_turn(launch)

    def _compile(self, kinds: tuple[object, ...]) -> tuple[Any, Any, struct.Struct]:
        if unknown := set(kinds) - set(_ARGUMENT_TYPES):
            raise TypeError(f"the numba kernels do not take {unknown.pop()}")
        entry = FunctionType(_entry.__code__, {"__name__": __name__, "body": self._body})
        # Numba's cache notices changes to one file only, and processes race over an index that
        # several variants share. A name made from the types and all sources avoids both.
        digest = hashlib.sha256(_sources() + repr(kinds).encode()).hexdigest()[:16]
        entry.__qualname__ = f"{self._body.__name__}_{digest}"
        arguments = types.Tuple([_ARGUMENT_TYPES[kind] for kind in kinds])
        signature = types.void(types.CPointer(arguments))
        compiled = cached(numba.cfunc, signature, error_model="numpy")(entry)
        run_here = ctypes.PYFUNCTYPE(None, ctypes.c_char_p)(compiled.address)
        layout = struct.Struct("".join("d" if kind is float else "q" for kind in kinds))
        return self._variants.setdefault(kinds, (compiled, run_here, layout))


def _entry(arguments: Pointer) -> None:
    body(*arguments[0])  # type: ignore[name-defined]  # noqa: F821


@functools.cache
def _sources() -> bytes:
    return b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
