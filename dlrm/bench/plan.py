"""What a benchmark run times."""

from typing import Literal

from pydantic import PositiveFloat, PositiveInt

from dlrm.config import Precision
from dlrm.config.section import Section

Mode = Literal["train", "predict"]
Peer = Literal["pytorch", "pytorch-per-table", "torchrec", "floor"]

PLOT_TITLE = "dlrm bench"
"""In a plot's metadata, it marks the file as one that may be replaced."""
USUAL_PEERS: tuple[Peer, ...] = ("pytorch", "torchrec", "floor")


class Plan(Section):
    devices: tuple[PositiveInt | None, ...] = (None,)
    """Device counts. None is one device, or as many as torchrun started."""
    batch_sizes: tuple[PositiveInt, ...] = (128, 2048)
    modes: tuple[Mode, ...] = ("train", "predict")
    peers: tuple[Peer, ...] = ()
    seconds: PositiveFloat = 0.5
    """About how long each system is timed in each case."""
    uniform: bool = False
    """Draw every id equally often, rather than log-uniformly."""
    ragged: bool = False
    """Draw each bag's length evenly between 0 and twice the mean."""
    from_host: bool = False
    """On a GPU, feed batches from the host's memory, rather than keep them on the device."""
    predict_precision: Precision = "fp32"
    int8: bool = False
    """Score from quantized tables."""
    model: str | None = None
    """The `module:Class` of the network to time, where it is not the built-in one."""
