"""Results, as standard output shows them."""

from collections.abc import Mapping
from typing import Any

from dlrm.text_table import format_table


def _cell(value: Any) -> str:
    if value is None:
        return "undefined"
    return f"{value:.4f}" if isinstance(value, float) else str(value)


def print_fields(fields: Mapping[str, Any]) -> None:
    lines = [[name, _cell(value)] for name, value in fields.items()]
    print(format_table(["", ""], lines, 2))


def print_groups(column: str, groups: Mapping[str, Mapping[str, Any]]) -> None:
    names = next(iter(groups.values()), {})
    lines = [[group, *map(_cell, row.values())] for group, row in groups.items()]
    print(format_table([column, *names], lines, 1 + len(names)))
