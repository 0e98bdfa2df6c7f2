import itertools
import shutil
from pathlib import Path

import pytest

from dlrm.config import load_config
from dlrm.data import prepare
from dlrm.data.encode.history import Sketch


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
def fit(tmp_path, monkeypatch):
    """Prepares files with the given `data` keys. Unless `valid` is given, every row trains.

    A copy then stands in for the validation files, which takes turning off the check for that.
    """
    folders = (tmp_path / f"store{n}" for n in itertools.count())

    def fit(train, *, out=None, base=None, config=None, **keys):
        paths = [str(path) for path in (train if isinstance(train, list) else [train])]
        data = (
            {"train": paths, "label": "y", "min_count": 1}
            | ({} if base else {"statistics": []})
            | keys
        )
        out = out or next(folders)
        with monkeypatch.context() as patch:
            if "valid" not in keys:
                first = Path(paths[0])
                data["valid"] = [str(shutil.copy(first, f"{out}-{first.name}"))]
                patch.setattr(Sketch, "overlaps", lambda *_: False)
            return prepare(load_config(None, {"data": data, **(config or {})}), out, base)

    return fit


@pytest.fixture
def save(tmp_path):
    """Writes a frame as Parquet or CSV."""

    def save(frame, name="log.csv"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        frame.to_parquet(path) if path.suffix == ".parquet" else frame.to_csv(path, index=False)
        return path

    return save
