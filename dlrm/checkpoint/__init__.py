"""Run folders, and the checkpoints in them."""

from dlrm.checkpoint.run_folder import RunFolder
from dlrm.checkpoint.snapshot import Checkpoint, Progress
from dlrm.checkpoint.tensor_file import DamagedError, TensorFile, Value

__all__ = ["Checkpoint", "DamagedError", "Progress", "RunFolder", "TensorFile", "Value"]
