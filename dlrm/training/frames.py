"""Rows given in memory become a file of the run, for other processes and for reruns to read."""

import hashlib
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from dlrm.checkpoint import RunFolder
from dlrm.data import to_table
from dlrm.durable import staged
from dlrm.errors import DlrmError
from dlrm.parallel.torchrun import under_torchrun


def keep_frame(frame: Any, run_folder: Path) -> Path:
    """Saves the rows as Parquet under their digest, so that other rows never replace them."""
    if under_torchrun():
        raise DlrmError(
            "under torchrun, train from files that all ranks can read, not from a frame"
        )
    sink = pa.BufferOutputStream()
    pq.write_table(to_table(frame), sink)
    content = sink.getvalue()
    path = run_folder / "frames" / f"{hashlib.sha256(content).hexdigest()[:16]}.parquet"
    with RunFolder(run_folder).claimed():
        if not path.exists():
            path.parent.mkdir(exist_ok=True)
            with staged(path) as partial:
                partial.write_bytes(content)
    return path
