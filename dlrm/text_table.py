"""Lays out the tables that commands print."""

import io
from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.table import Table
from rich.text import Text

_UNLIMITED_WIDTH = 1_000_000


def format_table(
    headings: Sequence[str], rows: Iterable[Sequence[str]], left_columns: int = 1
) -> str:
    """Plain aligned text, the same on a terminal and in a file: no colour, markup or wrapping.

    The first `left_columns` columns are aligned left, and the rest right. A heading may hold line
    breaks. Where all headings are empty, there is no heading line.
    """
    table = Table(box=None, pad_edge=False, show_header=any(headings))
    for number, heading in enumerate(headings):
        table.add_column(Text(heading), justify="left" if number < left_columns else "right")
    for row in rows:
        table.add_row(*map(Text, row))
    text = io.StringIO()
    console = Console(file=text, width=_UNLIMITED_WIDTH, force_terminal=False, force_jupyter=False)
    console.print(table)
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines())
