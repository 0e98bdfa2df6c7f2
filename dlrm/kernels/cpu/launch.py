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
from dlrm.kernels.cpu.inlining import InlineOnly
from dlrm.kernels.instructions import HAS_AVX512
from dlrm.kernels.jit import cached

Pointer: TypeAlias = Any
"""A tensor's first element, inside a kernel. None and empty tensors are null, and so false."""

Action = Callable[[], object]

Status = ctypes.c_int64
"""An error code that a kernel writes. It is cheaper to create and to read than a tensor."""

_MIN_PARALLEL_NS = 10_000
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
    Status: types.CPointer(types.int64),
}

_openmp = ctypes.CDLL(torch._C.__file__)
if not hasattr(_openmp, "GOMP_parallel"):
    raise DlrmError("the numba kernels need a torch built with OpenMP: set kernels=reference")
_gomp_parallel = ctypes.CFUNCTYPE(
    None, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_uint, ctypes.c_uint
)(("GOMP_parallel", _openmp))
# OpenMP's threads do not survive a fork, and a child that asked for them would wait for ever.
os.register_at_fork(after_in_child=lambda: torch.set_num_threads(1))


def _from_openmp(name: str, result: types.Type) -> Callable[[], int]:
    binding.add_symbol(f"dlrm_{name}", ctypes.cast(_openmp[name], ctypes.c_void_p).value)
    return types.ExternalFunction(f"dlrm_{name}", result())


thread_id = _from_openmp("omp_get_thread_num", types.int32)
thread_count = _from_openmp("omp_get_num_threads", types.int32)
barrier = _from_openmp("GOMP_barrier", types.void)

_OPTIONS = {"error_model": "numpy", "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
inlined = numba.njit(forceinline=True, pipeline_class=InlineOnly, **_OPTIONS)
"""Marks a function that kernels call."""


@inlined
def thread_range(count: int) -> tuple[int, int]:
    """This thread's `(start, stop)` in `range(count)`, as in OpenMP's static schedule."""
    return count * thread_id() // thread_count(), count * (thread_id() + 1) // thread_count()


class _ThreadState(threading.local):
    recording: list[Action] | None = None
    """Set during a recording: launches are appended to it and do not run."""


thread_state = _ThreadState()


def run_or_record(action: Action) -> None:
    """Runs `action` now or, during a recording, appends it to run in each replay."""
    if thread_state.recording is None:
        action()
    else:
        thread_state.recording.append(action)


def _run_parallel(address: int, packed: bytes, max_threads: int) -> None:
    # OpenMP ends the threads that a smaller team leaves idle, so kernels use one thread or all.
    _gomp_parallel(address, packed, min(torch.get_num_threads(), max_threads), 0)


class Kernel:
    """A function that every thread runs, compiled on first use for its tensors' dtypes.

    Call it with `cost_ns`, its estimated time on one thread, and then the body's arguments:
    tensors, numbers, None or a `Status`. It checks no bounds, so the caller must check shapes.
    """

    def __init__(self, body: Callable[..., None]) -> None:
        self._body = inlined(body)
        self._variants: dict[tuple[object, ...], tuple[Any, Any, struct.Struct]] = {}

    def __call__(self, cost_ns: int, *arguments: Any) -> None:
        arg_types: list[object] = []
        values: list[float] = []
        for argument in arguments:
            arg_type = type(argument)
            if arg_type is int or arg_type is bool or arg_type is float:
                arg_types.append(arg_type)
                values.append(argument)
            elif argument is None:
                arg_types.append(torch.float32)
                values.append(0)
            elif arg_type is Status:
                arg_types.append(arg_type)
                values.append(ctypes.addressof(argument))
            elif argument.is_cpu and argument.is_contiguous():
                arg_types.append(argument.dtype)
                values.append(argument.data_ptr())
            else:
                raise ValueError("the numba kernels need contiguous tensors on the CPU")
        key = tuple(arg_types)
        compiled, run_serial, layout = self._variants.get(key) or self._compile(key)
        packed = layout.pack(*values)
        if cost_ns < _MIN_PARALLEL_NS:
            launch = functools.partial(run_serial, packed)
        else:
            launch = functools.partial(
                _run_parallel, compiled.address, packed, torch.get_num_threads()
            )
        if thread_state.recording is not None:
            # The recorded launch holds raw addresses, so it must keep their tensors alive.
            kept = [a.detach() if isinstance(a, torch.Tensor) else a for a in arguments]
            vars(launch)["memory"] = kept
        run_or_record(launch)

    def _compile(self, arg_types: tuple[object, ...]) -> tuple[Any, Any, struct.Struct]:
        if unknown := set(arg_types) - set(_ARGUMENT_TYPES):
            raise TypeError(f"the numba kernels do not take {unknown.pop()}")
        entry = FunctionType(_entry.__code__, {"__name__": __name__, "body": self._body})
        # Numba's cache notices changes to one file only, and processes race over an index that
        # several variants share. A name made from the types and all sources avoids both.
        variant = repr((arg_types, HAS_AVX512)).encode()
        digest = hashlib.sha256(_sources() + variant).hexdigest()[:16]
        entry.__qualname__ = f"{self._body.__name__}_{digest}"
        arguments = types.Tuple([_ARGUMENT_TYPES[arg_type] for arg_type in arg_types])
        signature = types.void(types.CPointer(arguments))
        compiled = cached(numba.cfunc, signature, error_model="numpy")(entry)
        run_serial = ctypes.PYFUNCTYPE(None, ctypes.c_char_p)(compiled.address)
        layout = struct.Struct("".join("d" if arg_type is float else "q" for arg_type in arg_types))
        return self._variants.setdefault(arg_types, (compiled, run_serial, layout))


def _entry(arguments: Pointer) -> None:
    """The C entry point. `Kernel._compile` copies it with `body` bound to one kernel."""
    body(*arguments[0])  # type: ignore[name-defined]  # noqa: F821


@functools.cache
def _sources() -> bytes:
    return b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
