"""Train DLRM click models on your own log, on any number of devices."""

import importlib
from typing import TYPE_CHECKING, Any

from dlrm.errors import DlrmError

if TYPE_CHECKING:
    from dlrm.inference.predictor import Predictor, load
    from dlrm.model import DLRM, Features, ModelSpec
    from dlrm.training.start import train

__all__ = ["DLRM", "DlrmError", "Features", "ModelSpec", "Predictor", "load", "train"]

_MODULES = {
    "DLRM": "dlrm.model",
    "Features": "dlrm.model",
    "ModelSpec": "dlrm.model",
    "Predictor": "dlrm.inference.predictor",
    "load": "dlrm.inference.predictor",
    "train": "dlrm.training.start",
}


def __getattr__(name: str) -> Any:
    # Imported on first use, so that `dlrm --help` does not wait for torch.
    if name not in _MODULES:
        raise AttributeError(f"module 'dlrm' has no attribute {name!r}")
    return getattr(importlib.import_module(_MODULES[name]), name)
