"""The versioned JSON files that describe an encoder or a store. Each is written last."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from dlrm.errors import DlrmError

FORMAT_VERSION = 1


def write_manifest(path: Path, content: Mapping[str, Any]) -> None:
    partial = path.with_suffix(".partial")
    with partial.open("w", encoding="utf-8") as file:
        json.dump({"format_version": FORMAT_VERSION, **content}, file, ensure_ascii=False)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)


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
