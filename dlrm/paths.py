"""Paths as users give them: local ones, or URLs such as `s3://bucket/key`."""

import os
import re
from pathlib import Path


def is_url(path: str) -> bool:
    return bool(re.match(r"\w+://", path))


def absolute(path: str | os.PathLike[str]) -> str:
    """A path that means the same from any working directory."""
    path = os.fspath(path)
    return path if is_url(path) else str(Path(path).expanduser().absolute())
