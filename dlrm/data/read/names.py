"""Finds columns by name, whatever their letter case and word spacing."""

import difflib
import functools
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence

from dlrm.errors import DlrmError

MAX_COLUMNS = 4096
# `int_0` and `cat_0` are TorchRec's names for `I1` and `C1`, which many copies of the data carry.
_CRITEO_ALIASES = {f"int{n}": f"i{n + 1}" for n in range(13)} | {
    f"cat{n}": f"c{n + 1}" for n in range(26)
}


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


@functools.lru_cache(64)
def find_columns(columns: tuple[str, ...], wanted: tuple[str, ...]) -> Mapping[str, list[str]]:
    """Each wanted name's spellings among `columns`: itself, or else those that fold alike."""
    alike, exact = defaultdict(list), set(columns) & set(wanted)
    for column in columns:
        alike[fold(column)].append(column)
    return {
        name: [c for c in alike[fold(name)] if (c == name if name in exact else c not in exact)]
        for name in wanted
    }


def match_columns(
    source: str, columns: Sequence[str], wanted: Sequence[str], required: bool = True
) -> dict[str, str]:
    """Each wanted name's one spelling among `columns`."""
    found = find_columns(tuple(columns), tuple(wanted))
    if required and (absent := [name for name in found if not found[name]]):
        near = difflib.get_close_matches(absent[0], [c for c in columns if c not in found], n=1)
        hint = f" (is it {near[0]!r}?)" if near else ""
        raise DlrmError(
            f"{source} has no column {brief([repr(name) for name in absent])}{hint}. Its columns "
            f"are {brief(columns, 50)}. For a file without a header, name them in data.columns"
        )
    if twice := [name for name in found if len(found[name]) > 1]:
        raise DlrmError(f"{source} has more than one column named {twice[0]!r}: rename one")
    return {name: spellings[0] for name, spellings in found.items() if spellings}


def replaced_columns(
    headers: Collection[tuple[str, ...]], used: Sequence[str], known: Sequence[str]
) -> Iterator[tuple[tuple[str, ...], str, str]]:
    """Each header that lacks a used column, with the column and an unknown one in its place."""
    folded = {header: {fold(name): name for name in header} for header in headers}
    for name in used if len(headers) > 1 else []:
        having = [own for own in folded.values() if fold(name) in own]
        if 0 < len(having) < len(folded):
            usual = set(map(fold, known)).union(*having)
            for header, own in folded.items():
                odd = [] if fold(name) in own else [own[key] for key in own if key not in usual]
                yield from ((header, name, other) for other in odd)
