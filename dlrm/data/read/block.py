"""What every format's reader provides: chunks of a file, and blocks of Arrow columns from them."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np
import pyarrow as pa

from dlrm.data.read.files import File
from dlrm.errors import DlrmError


class Chunk(NamedTuple):
    """Whole lines of a text file as bytes, or rows of another file as an Arrow table."""

    file: File
    first: int
    """The number of its first line or row, from 1."""
    length: int
    content: Any


@dataclass
class Block:
    """The rows of some chunks."""

    table: pa.Table
    chunks: Sequence[Chunk]
    places: np.ndarray
    """Where each row starts among the chunks' lines or rows, from 0."""
    unreadable: dict[int, str] = field(default_factory=dict)
    """The places that could not be split into cells, and why. Their rows hold only nulls."""
    passed_over: Counter[str] = field(default_factory=Counter)
    decimal: str = "."

    def chunk_of(self, places: np.ndarray | int) -> Any:
        return np.searchsorted(np.cumsum([c.length for c in self.chunks]), places, side="right")

    def where(self, place: int) -> str:
        """For a message, as in `log.csv, line 7`."""
        index = self.chunk_of(place)
        chunk, before = self.chunks[index], sum(chunk.length for chunk in self.chunks[:index])
        unit = "line" if isinstance(chunk.content, bytes) else "row"
        return f"{chunk.file.name}, {unit} {chunk.first + place - before}"

    def problems(self) -> Iterator[str]:
        return (f"{self.where(place)}: {problem}" for place, problem in self.unreadable.items())

    def check_readable(self, skip_bad_rows: bool) -> None:
        if self.unreadable and not skip_bad_rows:
            raise DlrmError(f"{next(self.problems())}. Fix the row, or set data.skip_bad_rows=true")


class Reader(Protocol):
    """Reads the files of one format and header. Equal readers' chunks can be parsed together."""

    @property
    def schema(self) -> pa.Schema: ...

    def split(self, file: File, columns: Sequence[str]) -> Iterator[Chunk]:
        """The file in order, with at least those of the columns that it has."""

    def parse(self, chunks: Sequence[Chunk]) -> Block:
        """Does most of the work, on any thread."""


def text_schema(columns: Sequence[str]) -> pa.Schema:
    return pa.schema([(name, pa.string()) for name in columns])
