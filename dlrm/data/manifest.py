"""The versioned JSON files that describe an encoder or a store. Each is written last."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from dlrm.durable import write_text
from dlrm.errors import DlrmError

FORMAT_VERSION = 1


def write_manifest(path: Path, content: Mapping[str, Any]) -> None:
    write_text(path, json.dumps({"format_version": FORMAT_VERSION, **content}, ensure_ascii=False))


def read_manifest(path: Path) -> dict[str, Any]:
    content = json.loads(path.read_bytes())
    if content["format_version"] > FORMAT_VERSION:
        raise DlrmError(
            f"{path.parent} has format version {content['format_version']}, and this dlrm reads "
            f"up to {FORMAT_VERSION}: upgrade dlrm-trainer"
        )
    return content


@contextmanager
def opening(folder: Path, kind: str) -> Iterator[None]:
    """Reports missing, cut or garbled files as such."""
    try:
        yield
    except (OSError, EOFError, ValueError, KeyError, TypeError) as error:
        fix = ". Delete it, and prepare it again" if kind == "store" else ""
        raise DlrmError(f"the {kind} in {folder} is damaged: {error}{fix}") from None
