"""The version of what is stored: run folders, checkpoints, stores and encoders share one."""

from pathlib import Path

from dlrm.errors import DlrmError

FORMAT = 2


def check_format(version: int, path: Path) -> None:
    if version > FORMAT:
        raise DlrmError(
            f"{path} has format {version}, from a newer dlrm; this one reads up to {FORMAT}: "
            "upgrade dlrm-trainer"
        )
