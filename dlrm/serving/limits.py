"""What the server accepts, and the check of a request's body against that."""

from typing import Any, NamedTuple

from pydantic_core import from_json, to_json
from starlette.exceptions import HTTPException

from dlrm.data.read.names import MAX_COLUMNS

MAX_BODY_BYTES = 8 << 20
MAX_BODY_SECONDS = 10
MAX_ROWS = 10_000
MAX_TABLE_BYTES = 64 << 20
"""Of a request's rows, once lone values are repeated and absent ones filled in."""
MAX_QUEUED_REQUESTS = 1024
MAX_QUEUED_BYTES = 64 << 20

_CELL_BYTES = 8


class Query(NamedTuple):
    rows: dict[str, Any] | list[dict[str, Any]]
    """Never text or a list of texts, which `predict` would open as paths."""
    size: int
    """At least the number of rows."""


def read_query(body: bytes) -> Query:
    try:
        content = from_json(body, cache_strings="keys")
    except ValueError as error:
        raise HTTPException(400, f"the body is not JSON: {error}") from None
    if not isinstance(content, dict) or list(content) != ["rows"]:
        raise HTTPException(400, 'the body must be {"rows": ...}, with no other key')
    rows, repeated = content["rows"], 0
    if isinstance(rows, list) and all(isinstance(row, dict) for row in rows):
        size, columns = len(rows), len(set().union(*rows))
    elif isinstance(rows, dict):
        size, columns = _longest_column(rows), len(rows)
        lone = (v for v in rows.values() if not isinstance(v, list | dict) or len(v) == 1)
        repeated = len(to_json(list(lone))) if size > 1 else 0
    else:
        raise HTTPException(400, "rows must be an object of columns, or a list of objects")
    if size > MAX_ROWS or columns > MAX_COLUMNS:
        raise HTTPException(
            413, f"a request holds at most {MAX_ROWS:,} rows of {MAX_COLUMNS:,} columns"
        )
    if size * (columns * _CELL_BYTES + repeated) > MAX_TABLE_BYTES:
        raise HTTPException(
            413, f"written out in full, the rows pass {MAX_TABLE_BYTES >> 20} MiB: send fewer"
        )
    return Query(rows, size)


def _longest_column(columns: dict[str, Any]) -> int:
    """A column may also be an object keyed by row, as pandas writes it."""
    keys = set().union(*(values for values in columns.values() if type(values) is dict))
    return max(1, len(keys), *(len(values) for values in columns.values() if type(values) is list))
