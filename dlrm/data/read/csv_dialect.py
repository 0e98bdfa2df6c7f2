"""Finds a delimited file's separator, its header and its first row."""

import csv
import itertools
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from dlrm.config import DataConfig
from dlrm.data.read.names import check_width, fold
from dlrm.errors import DlrmError

CRITEO_NUMERIC = [f"I{n}" for n in range(1, 14)]
CRITEO_CATEGORICAL = [f"C{n}" for n in range(1, 27)]
CRITEO_COLUMNS = ["label", *CRITEO_NUMERIC, *CRITEO_CATEGORICAL]

_COUNT = re.compile(r"([-+]?\d[\d.]*([eE][-+]\d+)?)?")
_UNIT = re.compile(r"-*|\([^\d()]+\)|\[[^\d'\",\]]+\]")
_DELIMITERS = "\t;,|"
_LINES_SEEN, _BYTES_SEEN = 64, 1 << 17
_LABEL = r"[-+]?[\d.]+"
_SPARSE_FORMATS = {
    "libffm": rf"{_LABEL}(\s+\d+:\d+:[-+\d.e]+)+",
    "libsvm": rf"{_LABEL}(\s+(qid|\d+):[-+\d.e]+)+( *#.*)?",
    "Vowpal Wabbit": rf"({_LABEL} [^|,;\t]*)?\|\S* +[^\s|].*",
}


class Dialect(NamedTuple):
    delimiter: str
    columns: list[str]
    start: int
    """How many bytes come before the first row."""
    titles: int
    """How many lines of title or comment are among them."""
    header: bytes = b""
    """Those bytes."""

    def fits(self, head: bytes) -> bool:
        """Whether another file starts in the same way, which spares a folder's files the search."""
        if self.start:
            return head.startswith(self.header) and head[self.start : self.start + 1] != b"\n"
        fields = re.split(rb"[\r\n]", head, maxsplit=1)[0].split(self.delimiter.encode())
        names = {fold(field.decode(errors="replace").strip('" ')) for field in fields}
        return len(fields) == len(self.columns) and names.isdisjoint(map(fold, self.columns))


class _Line(NamedTuple):
    start: int
    stop: int
    fields: list[str]

    @property
    def is_comment(self) -> bool:
        return self.fields[0].startswith("#")


@dataclass
class _Split:
    """The file's first lines that are not blank, split at one delimiter."""

    delimiter: str
    lines: list[_Line]

    def __post_init__(self) -> None:
        widths = Counter(len(line.fields) for line in reversed(self.lines))
        self.width, self.agreeing = widths.most_common(1)[0] if widths else (0, 0)
        self.rows = [line for line in self.lines if len(line.fields) == self.width]

    def merit(self) -> tuple[bool, float, int]:
        return self.width > 1, self.agreeing / max(len(self.lines), 1), self.width

    def under(self, header: _Line) -> Dialect:
        names = [header.fields[0].removeprefix("# "), *header.fields[1:]]
        named = [name or f"Unnamed: {n}" for n, name in enumerate(names)]
        at = self.lines.index(header)
        at += self._holds_units(at + 1)
        return Dialect(self.delimiter, named, self.lines[at].stop, at)

    def _holds_units(self, at: int) -> bool:
        """Whether a line is like `-,(kg),[s]` or `---,---`, and unlike any below it."""
        below = {field for line in self.lines[at + 1 :] for field in line.fields if field}
        if not below or self.width < 2:
            return False
        return all(_UNIT.fullmatch(field) and field not in below for field in self.lines[at].fields)

    def is_among_data(self, line: _Line) -> bool:
        """Whether a line has a full row above it, and holds a number or another row's value."""
        others = [row for row in self.rows if row is not line and not row.is_comment]
        if not any(row.start < line.start and all(row.fields) for row in others):
            return False
        values = {cell for row in others for cell in enumerate(row.fields)}
        filled = (cell for cell in enumerate(line.fields) if cell[1])
        return self.width > 1 and any(_COUNT.fullmatch(c[1]) or c in values for c in filled)

    def fits(self, names: list[str]) -> bool:
        """Whether rows hold these columns, and then at most an empty one."""
        spare = self.width - len(names)
        return spare == 0 or (spare == 1 and not any(row.fields[-1] for row in self.rows))

    def headerless(self, names: list[str]) -> Dialect:
        """Titles and comments are passed over, but a ragged first row is left to be reported."""

        def is_title(line: _Line) -> bool:
            if len(line.fields) != self.width:
                return line.is_comment or len(line.fields) == 1
            # A spreadsheet pads its title with separators, but Criteo's rows start with a number.
            worded = not _COUNT.fullmatch(line.fields[0])
            return names[-1] == "C26" and worded and not any(line.fields[1:])

        titles = list(itertools.takewhile(is_title, self.lines))
        columns = [*names, f"Unnamed: {len(names)}"][: self.width]
        return Dialect(self.delimiter, columns, titles[-1].stop if titles else 0, len(titles))

    def starts_with_counts(self, names: list[str]) -> bool:
        """Whether the first full row opens with Criteo's numbers, but for a bad value or two."""
        first = next((row for row in self.rows if any(row.fields[1:])), self.rows[0])
        counts = first.fields[: len(names) - len(CRITEO_CATEGORICAL)]
        return sum(not _COUNT.fullmatch(count) for count in counts) <= 2


def find_dialect(name: str, head: bytes, settings: DataConfig, expected: Sequence[str]) -> Dialect:
    """The header is the line that names the most `expected` columns, or else there is none."""
    if b"\0" in head[:2]:
        raise DlrmError(f"{name} is not UTF-8 text. If it is UTF-16, set data.encoding=utf-16")
    lines = head.splitlines(keepends=True)
    splits = [_split(lines, mark, settings.quoted) for mark in settings.delimiter or _DELIMITERS]
    likeliest = max(splits, key=_Split.merit)
    if not likeliest.lines:
        raise DlrmError(f"{name} has no row that can be read. Is a quote left open?")
    check_width(name, likeliest.width)
    if dialect := _find_header(splits, settings.columns, expected):
        check_width(name, len(dialect.columns))
        return dialect
    first_lines = [line.decode().strip() for line in lines[:_LINES_SEEN] if line.strip()]
    for form, pattern in _SPARSE_FORMATS.items():
        fitting_lines = sum(bool(re.fullmatch(pattern, line)) for line in first_lines)
        if not settings.delimiter and 2 * fitting_lines > len(first_lines):
            raise DlrmError(
                f"{name} is in {form} format, which names no columns. Give the table that it was "
                "made from, with a column for each field, as CSV or Parquet"
            )
    if settings.columns:
        labels = set(map(fold, settings.labels))
        unlabelled = [each for each in settings.columns if fold(each) not in labels]
        for names in settings.columns, unlabelled:
            if fitting := [split for split in splits if split.fits(names)]:
                return max(fitting, key=_Split.merit).headerless(names)
        raise DlrmError(
            f"{name} has {likeliest.width} fields a row, but data.columns names "
            f"{len(settings.columns)}"
        )
    for names in CRITEO_COLUMNS, CRITEO_COLUMNS[1:]:
        if likeliest.fits(names) and likeliest.starts_with_counts(names):
            return likeliest.headerless(names)
    return likeliest.under(likeliest.rows[0])


def _split(head: list[bytes], delimiter: str, quoted: bool | None) -> _Split:
    reader = csv.reader(
        map(bytes.decode, head),
        delimiter=delimiter,
        skipinitialspace=delimiter != " ",
        quoting=csv.QUOTE_NONE if quoted is False else csv.QUOTE_MINIMAL,
    )
    lines: list[_Line] = []
    start = read = 0
    with suppress(csv.Error):  # A very long field: the lines above it will do.
        for fields in reader:
            stop, read = start + sum(map(len, head[read : reader.line_num])), reader.line_num
            if any(fields := [field.strip() for field in fields]):
                lines.append(_Line(start, stop, fields))
            if len(lines) == _LINES_SEEN or (stop > _BYTES_SEEN and len(lines) >= 3):
                break
            start = stop
    return _Split(delimiter, lines)


def _find_header(
    splits: list[_Split], stated: list[str], expected: Sequence[str]
) -> Dialect | None:
    names = {fold(name) for name in [*stated, *expected]}

    def merit(candidate: tuple[_Split, _Line]) -> tuple[int, bool, bool, bool]:
        split, line = candidate
        named = len(names & {fold(field.removeprefix("# ")) for field in line.fields})
        return named, len(line.fields) == split.width, split.width > 1, not line.is_comment

    by_merit = sorted(splits, key=_Split.merit, reverse=True)
    split, line = max(((r, line) for r in by_merit for line in r.lines), key=merit)
    # One value that happens to spell a name does not make a header.
    named = merit((split, line))[0]
    if named <= len(stated) // 2 or (named == 1 and split.is_among_data(line)):
        return None
    return split.under(line)
