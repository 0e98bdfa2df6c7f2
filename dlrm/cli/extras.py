"""Turns a missing optional dependency into advice."""

from collections.abc import Iterator
from contextlib import contextmanager

from dlrm.errors import DlrmError


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Surrounds the imports that rely on an extra."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise DlrmError(
            f'{error.name} is not installed: in the clone, run pip install ".[{extra}]"'
        ) from None
