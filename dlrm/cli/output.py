"""Results, as standard output shows them."""

from collections.abc import Mapping
from typing import Any


def _cell(value: Any) -> str:
    if value is None:
        return "undefined"
    return f"{value:.4f}" if isinstance(value, float) else str(value)


def print_fields(fields: Mapping[str, Any]) -> None:
    width = max(map(len, fields))
    for name, value in fields.items():
        print(f"{name:<{width}}  {_cell(value)}")


def print_groups(column: str, groups: Mapping[str, Mapping[str, Any]]) -> None:
    names = next(iter(groups.values()), {})
    lines = [[column, *names], *([g, *map(_cell, row.values())] for g, row in groups.items())]
    widths = [max(map(len, cells)) for cells in zip(*lines, strict=True)]
    for line in lines:
        print("  ".join(map(str.ljust, line, widths)).rstrip())
