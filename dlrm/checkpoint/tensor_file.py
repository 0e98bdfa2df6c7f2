"""Safetensors files, written and read a block at a time so that nobody holds a whole table.

The library cannot append, but the format can: a length, a JSON header, then the values end to end.
With the tables first and in order, the file holds the very matrix that the kernels read.
"""

import itertools
import json
import math
import mmap
import struct
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Protocol

import torch
from torch import Tensor

from dlrm.errors import DlrmError

_BLOCK_BYTES = 1 << 23
_DTYPE_NAMES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}
_DTYPES = {name: dtype for dtype, name in _DTYPE_NAMES.items()}
_ALIGNMENT = 64
# Without it, Linux refuses a private map larger than its memory. Python names it from 3.13 on.
_MAP_NORESERVE = 0x4000 if sys.platform == "linux" else 0


class DamagedError(DlrmError):
    """A checkpoint's files are not what was written."""


class Value(Protocol):
    """A tensor that is reached by rows. Reading may be a collective, which all ranks must join."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    trained: bool
    """False for buffers and frozen parameters, which may hold infinities, as a mask does."""
    holders: int
    """How many ranks its rows are spread over."""

    def read_dealt(self, spans: Sequence[tuple[int, int]]) -> Tensor:
        """On rank `r` the rows `spans[r]`, of at most `holders` spans that follow each other."""

    def write(self, start: int, block: Tensor) -> None: ...


def _spans(shape: tuple[int, ...], dtype: torch.dtype) -> Iterator[tuple[int, int]]:
    if not math.prod(shape):
        return iter(())
    rows, *rest = shape or (1,)
    step = max(_BLOCK_BYTES // (math.prod(rest) * dtype.itemsize), 1)
    return ((start, min(start + step, rows)) for start in range(0, rows, step))


def header(values: Mapping[str, Value]) -> bytes:
    entries, offset = {}, 0
    for name, value in values.items():
        end = offset + math.prod(value.shape) * value.dtype.itemsize
        if value.dtype not in _DTYPE_NAMES:
            raise DlrmError(f"{name} is {value.dtype}, which a checkpoint cannot hold")
        dtype = _DTYPE_NAMES[value.dtype]
        entries[name] = {"dtype": dtype, "shape": value.shape, "data_offsets": [offset, end]}
        offset = end
    text = json.dumps(entries).encode()
    text += b" " * (-(8 + len(text)) % _ALIGNMENT)
    return struct.pack("<Q", len(text)) + text


def blocks(values: Mapping[str, Value], rank: int) -> Iterator[tuple[str, int, Tensor]]:
    """The blocks that this rank writes, each with its value's name and its offset past the header.

    Sharded values come first, a block for each rank at a time, so no rank gets ahead of the others.
    """
    sizes = (math.prod(value.shape) * value.dtype.itemsize for value in values.values())
    offsets = dict(zip(values, itertools.accumulate(sizes, initial=0), strict=False))
    for name, value in sorted(values.items(), key=lambda item: -item[1].holders):
        spans = list(_spans(value.shape, value.dtype)) if rank < value.holders else []
        row_bytes = math.prod(value.shape[1:]) * value.dtype.itemsize
        for first in range(0, len(spans), value.holders):
            dealt = spans[first : first + value.holders]
            block = value.read_dealt(dealt)
            if rank < len(dealt):
                yield name, offsets[name] + dealt[rank][0] * row_bytes, block


def raw(block: Tensor) -> memoryview:
    return block.cpu().flatten().contiguous().view(torch.uint8).numpy().data


class TensorFile:
    """The library's reader maps a whole file privately, which fails for one larger than memory."""

    def __init__(self, path: Path, rename: Callable[[str], str] = str) -> None:
        self.path, size = path, path.stat().st_size
        try:
            with path.open("rb") as file:
                (length,) = struct.unpack("<Q", file.read(8))
                stored = json.loads(file.read(min(length, size)))
            entries = {rename(name): entry for name, entry in stored.items()}
            self.shapes = {name: tuple(entry["shape"]) for name, entry in entries.items()}
            self._dtypes = {name: _DTYPES[entry["dtype"]] for name, entry in entries.items()}
            self._starts, end = {}, 8 + length
            for name, entry in entries.items():
                self._starts[name] = end
                end += math.prod(self.shapes[name]) * self._dtypes[name].itemsize
                if entry["data_offsets"] != [self._starts[name] - 8 - length, end - 8 - length]:
                    raise ValueError(name)
        except (ValueError, KeyError, TypeError, AttributeError, struct.error) as error:
            raise DamagedError(f"{path} is damaged: its header is unreadable") from error
        if end != size:
            raise DamagedError(f"{path} is damaged: its size is not that of its tensors")

    def check(self, values: Mapping[str, Value]) -> None:
        """Refuses a file whose names, shapes or dtypes are not those of `values`."""
        saved = {name: _describe(shape, self._dtypes[name]) for name, shape in self.shapes.items()}
        wanted = {name: _describe(value.shape, value.dtype) for name, value in values.items()}
        for name in wanted | saved:
            if saved.get(name) != wanted.get(name):
                raise DlrmError(
                    f"{self.path} does not fit the model: {name} is {saved.get(name, 'missing')} "
                    f"in the file, but {wanted.get(name, 'missing')} in the model"
                )

    def read_into(self, name: str, value: Value) -> None:
        """Fills `value`, a block at a time."""
        shape, dtype = self.shapes[name], self._dtypes[name]
        buffer = None
        with self.path.open("rb") as file:
            file.seek(self._starts[name])
            for start, stop in _spans(shape, dtype):
                if buffer is None:
                    buffer = torch.empty(stop, *shape[1:], dtype=dtype)
                file.readinto(raw(buffer[: stop - start]))
                value.write(start, buffer[: stop - start])

    def map(self, names: Sequence[str]) -> Tensor:
        """Neighbouring tensors, as one matrix. Pages load on use, and writes stay private."""
        stored = list(self.shapes)
        if stored[stored.index(names[0]) :][: len(names)] != list(names):
            raise DamagedError(f"{self.path} is damaged: its tables are out of order")
        with self.path.open("rb") as file:
            memory = mmap.mmap(file.fileno(), 0, mmap.MAP_PRIVATE | _MAP_NORESERVE)
        first, count = names[0], sum(math.prod(self.shapes[name]) for name in names)
        flat = torch.frombuffer(
            memory, dtype=self._dtypes[first], count=count, offset=self._starts[first]
        )
        return flat.view(-1, *self.shapes[first][1:])


def _describe(shape: Sequence[int], dtype: torch.dtype) -> str:
    return f"{str(dtype).removeprefix('torch.')} {list(shape)}"
