"""What every reader yields: blocks of raw rows that know where they came from."""

import difflib
import functools
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

import numpy as np
import pyarrow as pa

from dlrm.errors import DlrmError

MAX_COLUMNS = 4096
MAX_ROW_BYTES = 16 << 20
# `int_0` and `cat_0` are TorchRec's names for `I1` and `C1`, which many copies of the data carry.
_CRITEO_ALIASES = {f"int{n}": f"i{n + 1}" for n in range(13)} | {
    f"cat{n}": f"c{n + 1}" for n in range(26)
}


@dataclass
class Dropped:
    """The lines of input that became no row."""

    blank: int = 0
    bad: int = 0
    first_problem: str = ""
    titles: int = 0

    def add(self, other: "Dropped") -> None:
        self.blank += other.blank
        self.bad += other.bad
        self.titles += other.titles
        self.first_problem = self.first_problem or other.first_problem

    def notes(self, fate: str = "skipped") -> list[str]:
        counts = {"title or comment lines": self.titles, "blank rows": self.blank}
        notes = [f"{kind} passed over: {count:,}" for kind, count in counts.items() if count]
        if self.bad:
            notes.append(f"bad rows {fate}: {self.bad:,}, such as {self.first_problem}")
        return notes


@dataclass(frozen=True)
class Block:
    table: pa.Table
    where: Callable[[int], str]
    """Names a row for a message, as in `log.csv, line 7`."""
    dropped: Dropped = field(default_factory=Dropped)
    decimal: str = "."
    gaps: Sequence[int] = ()
    """For each line that could not be split into fields, how many rows came before it."""

    def without(self, unwanted: np.ndarray) -> "Block":
        """The block less the rows that the mask marks."""
        rows = np.flatnonzero(~unwanted)
        return replace(self, table=self.table.take(rows), where=lambda row: self.where(rows[row]))

    def with_gaps_filled(self) -> "Block":
        """The block with a row of missing values in each gap."""
        if not self.gaps:
            return self
        rows = np.insert(np.arange(len(self.table)), self.gaps, -1)
        table = self.table.take(pa.array(rows, mask=rows < 0))
        return replace(self, table=table, where=lambda row: self.where(rows[row]), gaps=())

    def with_missing(self, column: str, unwanted: np.ndarray) -> "Block":
        """The block with missing values in the cells of `column` that the mask marks."""
        cells = self.table[column].take(pa.array(np.arange(len(unwanted)), mask=unwanted))
        place = self.table.column_names.index(column)
        return replace(self, table=self.table.set_column(place, column, cells))


class Source(Protocol):
    """One file or frame."""

    name: str
    columns: list[str]

    def blocks(self, columns: Sequence[str]) -> Iterator[Callable[[], Block]]:
        """The rows in order, with at least these columns. Any thread may make each block."""


@functools.lru_cache(4 * MAX_COLUMNS)
def fold(name: str) -> str:
    """What the spellings of a column's name have in common."""
    name = re.sub(r"(?<=\w)[ _-](?=\w)", "", name.strip().casefold())
    return _CRITEO_ALIASES.get(name, name)


def brief(names: Sequence[str], most: int = 12) -> str:
    """A list of names that stays short."""
    shown = ", ".join(name if len(name) <= 60 else name[:57] + "..." for name in names[:most])
    return shown if len(names) <= most else f"{shown} and {len(names) - most:,} more"


def check_width(source: str, width: int) -> None:
    if width > MAX_COLUMNS:
        raise DlrmError(f"{source} has {width:,} columns; the limit is {MAX_COLUMNS:,}")


def match_columns(source: str, columns: Sequence[str], wanted: Sequence[str]) -> dict[str, str]:
    """Each wanted name's spelling among `columns`: itself, or else one that folds alike."""
    counts, alike = Counter(columns), defaultdict(list)
    for column in columns:
        alike[fold(column)].append(column)
    exact = counts.keys() & wanted
    found = {
        name: [name] * counts[name] or [other for other in alike[fold(name)] if other not in exact]
        for name in wanted
    }
    if absent := [name for name in found if not found[name]]:
        near = difflib.get_close_matches(absent[0], [c for c in columns if c not in exact], n=1)
        hint = f" (is it {near[0]!r}?)" if near else ""
        raise DlrmError(
            f"{source} has no column {brief([repr(name) for name in absent])}{hint}. Its columns "
            f"are {brief(columns, 50)}. For a file without a header, name them in data.columns"
        )
    if twice := [name for name in found if len(found[name]) > 1]:
        raise DlrmError(f"{source} has more than one column named {twice[0]!r}: rename one")
    return {name: spellings[0] for name, spellings in found.items()}
