"""Finds a delimited file's separator, its header and its first row."""

import itertools
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from dlrm.config import DataConfig
from dlrm.data.blocks import MAX_COLUMNS, check_width, fold
from dlrm.data.text import QUOTED, read_chunks, row_pattern
from dlrm.errors import DlrmError

CRITEO_NUMERIC = [f"I{n}" for n in range(1, 14)]
CRITEO_CATEGORICAL = [f"C{n}" for n in range(1, 27)]
CRITEO_COLUMNS = ["label", *CRITEO_NUMERIC, *CRITEO_CATEGORICAL]

_COUNT = re.compile(r"([-+]?\d[\d.]*([eE][-+]\d+)?)?")
_UNIT = re.compile(r"-*|\([^\d()]+\)|\[[^\d'\",\]]+\]")
_DELIMITERS = "\t;,|"
_LINES_SEEN, _BYTES_SEEN, _HEAD_BYTES = 64, 1 << 17, 1 << 20


class Layout(NamedTuple):
    delimiter: str
    columns: list[str]
    start: int
    """How many bytes come before the first row."""
    titles: int
    """How many lines of title or comment are among them."""


class _Line(NamedTuple):
    start: int
    stop: int
    fields: list[str]

    @property
    def is_comment(self) -> bool:
        return self.fields[0].startswith("#")


@dataclass
class _Reading:
    """The file's first lines that are not blank, split at one delimiter."""

    delimiter: str
    lines: list[_Line]

    def __post_init__(self) -> None:
        widths = Counter(len(line.fields) for line in reversed(self.lines))
        self.width, self.agreeing = widths.most_common(1)[0] if widths else (0, 0)
        self.rows = [line for line in self.lines if len(line.fields) == self.width]

    def merit(self) -> tuple[bool, float, int]:
        return self.width > 1, self.agreeing / max(len(self.lines), 1), self.width

    def under(self, header: _Line) -> Layout:
        names = [header.fields[0].removeprefix("# "), *header.fields[1:]]
        named = [name or f"Unnamed: {n}" for n, name in enumerate(names)]
        at = self.lines.index(header)
        at += self._holds_units(at + 1)
        return Layout(self.delimiter, named, self.lines[at].stop, at)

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

    def headerless(self, names: list[str]) -> Layout:
        """Titles and comments are passed over, but a ragged first row is left to be reported."""

        def is_title(line: _Line) -> bool:
            if len(line.fields) != self.width:
                return line.is_comment or len(line.fields) == 1
            # A spreadsheet pads its title with separators, but Criteo's rows start with a number.
            worded = not _COUNT.fullmatch(line.fields[0])
            return names[-1] == "C26" and worded and not any(line.fields[1:])

        titles = list(itertools.takewhile(is_title, self.lines))
        columns = [*names, f"Unnamed: {len(names)}"][: self.width]
        return Layout(self.delimiter, columns, titles[-1].stop if titles else 0, len(titles))

    def starts_with_counts(self, names: list[str]) -> bool:
        """Whether the first full row opens with Criteo's numbers, but for a bad value or two."""
        first = next((row for row in self.rows if any(row.fields[1:])), self.rows[0])
        counts = first.fields[: len(names) - len(CRITEO_CATEGORICAL)]
        return sum(not _COUNT.fullmatch(count) for count in counts) <= 2


def find_layout(path: Path, settings: DataConfig, expected: Sequence[str]) -> Layout:
    """The header is the line that names the most `expected` columns, or else there is none."""
    with closing(read_chunks(path, settings.encoding, size=_HEAD_BYTES)) as chunks:
        head = next(chunks, None)
    if head is None or not head.data.strip():
        raise DlrmError(f"{path} is empty")
    head.check_text()
    if b"\0" in head.data[:2]:
        raise DlrmError(f"{path} is not UTF-8 text. If it is UTF-16, set data.encoding=utf-16")
    readings = [_read(head.data, mark) for mark in settings.delimiter or _DELIMITERS]
    likeliest = max(readings, key=_Reading.merit)
    if not likeliest.lines:
        raise DlrmError(f"{path} has no row that can be read. Is a quote left open?")
    check_width(str(path), likeliest.width)
    if layout := _find_header(readings, settings.columns, expected):
        check_width(str(path), len(layout.columns))
        return layout
    if settings.columns:
        unlabelled = [name for name in settings.columns if fold(name) != fold(settings.label or "")]
        for names in settings.columns, unlabelled:
            if fitting := [reading for reading in readings if reading.fits(names)]:
                return max(fitting, key=_Reading.merit).headerless(names)
        raise DlrmError(
            f"{path} has {likeliest.width} fields a row, but data.columns names "
            f"{len(settings.columns)}"
        )
    for names in CRITEO_COLUMNS, CRITEO_COLUMNS[1:]:
        if likeliest.fits(names) and likeliest.starts_with_counts(names):
            return likeliest.headerless(names)
    return likeliest.under(likeliest.rows[0])


def _read(data: bytes, delimiter: str) -> _Reading:
    row = re.compile(row_pattern(delimiter))
    mark = re.escape(delimiter.encode())
    field = re.compile(rb"%s(?: *+(%s))?([^%s]*+)" % (mark, QUOTED, mark))
    lines: list[_Line] = []
    start, data = 0, data + b"\n"
    while len(lines) < _LINES_SEEN and (start < _BYTES_SEEN or len(lines) < 3):
        if not (match := row.match(data, start)):
            break
        fields = []
        for found in field.finditer(delimiter.encode() + match[0].rstrip(b"\r\n")):
            quoted = (found[1] or b"")[1:-1].replace(b'""', b'"')
            fields.append((quoted + found[2]).decode().strip())
            if len(fields) > 16 * MAX_COLUMNS:
                break
        if any(fields):
            lines.append(_Line(start, match.end(), fields))
        start = match.end()
    return _Reading(delimiter, lines)


def _find_header(
    readings: list[_Reading], stated: list[str], expected: Sequence[str]
) -> Layout | None:
    names = {fold(name) for name in [*stated, *expected]}

    def merit(candidate: tuple[_Reading, _Line]) -> tuple[int, bool, bool, bool]:
        reading, line = candidate
        named = len(names & {fold(field.removeprefix("# ")) for field in line.fields})
        return named, len(line.fields) == reading.width, reading.width > 1, not line.is_comment

    by_merit = sorted(readings, key=_Reading.merit, reverse=True)
    reading, line = max(((r, line) for r in by_merit for line in r.lines), key=merit)
    # One value that happens to spell a name does not make a header.
    named = merit((reading, line))[0]
    if named <= len(stated) // 2 or (named == 1 and reading.is_among_data(line)):
        return None
    return reading.under(line)
