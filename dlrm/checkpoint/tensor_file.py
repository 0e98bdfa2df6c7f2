"""Safetensors files, written and read a block at a time so that nobody holds a whole table.

The library cannot append, but the format can: a length, a JSON header, then the values end to end.
With the tables first and in order, the file holds the very matrix that the kernels read.
"""

import json
import math
import mmap
import struct
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Protocol

import torch
from torch import Tensor

_BLOCK_BYTES = 1 << 23
_DTYPE_NAMES = {torch.float32: "F32", torch.bfloat16: "BF16"}
_DTYPES = {name: dtype for dtype, name in _DTYPE_NAMES.items()}
_ALIGNMENT = 64
# Without it, Linux refuses a private map larger than its memory. Python names it from 3.13 on.
_MAP_NORESERVE = 0x4000 if sys.platform == "linux" else 0


class Value(Protocol):
    """A tensor that is reached by rows. Reading may be a collective, which all ranks must join."""

    shape: tuple[int, ...]
    dtype: torch.dtype

    def read(self, start: int, stop: int) -> Tensor: ...

    def write(self, start: int, block: Tensor) -> None: ...


def _spans(shape: tuple[int, ...], dtype: torch.dtype) -> Iterator[tuple[int, int]]:
    step = max(_BLOCK_BYTES // (math.prod(shape[1:]) * dtype.itemsize), 1)
    return ((start, min(start + step, shape[0])) for start in range(0, shape[0], step))


def header(values: Mapping[str, Value]) -> bytes:
    entries, offset = {}, 0
    for name, value in values.items():
        end = offset + math.prod(value.shape) * value.dtype.itemsize
        dtype = _DTYPE_NAMES[value.dtype]
        entries[name] = {"dtype": dtype, "shape": value.shape, "data_offsets": [offset, end]}
        offset = end
    text = json.dumps(entries).encode()
    text += b" " * (-(8 + len(text)) % _ALIGNMENT)
    return struct.pack("<Q", len(text)) + text


def blocks(values: Mapping[str, Value]) -> Iterator[tuple[str, Tensor]]:
    """What follows the header, each block with its value's name."""
    for name, value in values.items():
        for start, stop in _spans(value.shape, value.dtype):
            yield name, value.read(start, stop)


def raw(block: Tensor) -> memoryview:
    return block.cpu().flatten().view(torch.uint8).numpy().data


class TensorFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        with path.open("rb") as file:
            (length,) = struct.unpack("<Q", file.read(8))
            entries = json.loads(file.read(length))
        self.shapes = {name: tuple(entry["shape"]) for name, entry in entries.items()}
        self._dtypes = {name: _DTYPES[entry["dtype"]] for name, entry in entries.items()}
        self._starts = {name: 8 + length + e["data_offsets"][0] for name, e in entries.items()}

    def read_into(self, name: str, value: Value) -> None:
        """Fills `value`, or its first rows where it has more than were saved."""
        shape, dtype = self.shapes[name], self._dtypes[name]
        buffer = None
        with self.path.open("rb") as file:
            file.seek(self._starts[name])
            for start, stop in _spans(shape, dtype):
                if buffer is None:
                    buffer = torch.empty(stop, *shape[1:], dtype=dtype)
                file.readinto(raw(buffer[: stop - start]))
                value.write(start, buffer[: stop - start])

    def map(self, name: str, shape: tuple[int, ...]) -> Tensor:
        """The memory from `name` on, as `shape`. Pages load on use, and writes stay private."""
        with self.path.open("rb") as file:
            memory = mmap.mmap(file.fileno(), 0, mmap.MAP_PRIVATE | _MAP_NORESERVE)
        dtype, start = self._dtypes[name], self._starts[name]
        return torch.frombuffer(memory, dtype=dtype, count=math.prod(shape), offset=start).view(
            shape
        )
