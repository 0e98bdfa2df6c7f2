"""The versioned JSON files that describe an encoder or a store. Each is written last."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from dlrm.durable import write_text
from dlrm.errors import DlrmError
from dlrm.formats import FORMAT, check_format


class DamagedDataError(DlrmError):
    """A store's or an encoder's files are not what was written."""


def write_manifest(path: Path, content: Mapping[str, Any]) -> None:
    write_text(path, json.dumps({"format_version": FORMAT, **content}, ensure_ascii=False))


def read_manifest(path: Path) -> dict[str, Any]:
    content = json.loads(path.read_bytes())
    check_format(content["format_version"], path.parent)
    return content


def signature(*facts: Any) -> str:
    """Runs of every format know their data by such a hash, so it never changes."""
    return hashlib.sha256(json.dumps([1, *facts]).encode()).hexdigest()[:32]


@contextmanager
def opening(folder: Path, kind: str) -> Iterator[None]:
    """Reports missing, cut or garbled files as such."""
    try:
        yield
    except (OSError, EOFError, ValueError, KeyError, TypeError) as error:
        fix = ". Delete it, and prepare it again" if kind == "store" else ""
        raise DamagedDataError(f"the {kind} in {folder} is damaged: {error}{fix}") from None
