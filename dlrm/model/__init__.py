"""The network. It knows nothing of devices."""

from dlrm.model.mlp import Linear, Noise
from dlrm.model.network import DLRM, DTYPES, checked_dtype
from dlrm.model.tables import Tables

__all__ = ["DLRM", "DTYPES", "Linear", "Noise", "Tables", "checked_dtype"]
