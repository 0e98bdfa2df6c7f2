import itertools

import pytest

from dlrm.config import load_config
from dlrm.data import prepare


@pytest.fixture
def write(tmp_path):
    """Writes text or bytes to a file in the test's folder."""

    def write(content, name="log.csv"):
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write


@pytest.fixture
def fit(tmp_path):
    """Prepares files with the given `data` keys. Unless told otherwise, every row trains."""
    folders = (tmp_path / f"store{n}" for n in itertools.count())

    def fit(train, *, out=None, base=None, config=None, **keys):
        paths = [str(path) for path in (train if isinstance(train, list) else [train])]
        data = {"train": paths, "valid": paths[:1], "label": "y", "min_count": 1} | keys
        return prepare(
            load_config(None, {"data": data, **(config or {})}), out or next(folders), base
        )

    return fit
