"""The model: embedding tables, then a network. It knows nothing of devices."""

from dlrm.model.attention import Attention
from dlrm.model.boundary import Features, History, ModelSpec
from dlrm.model.dlrm import DLRMNetwork
from dlrm.model.dropout import DropoutSeed
from dlrm.model.embeddings import Embeddings
from dlrm.model.interactions import Cat, Cross, Dot
from dlrm.model.mlp import MLP, Linear
from dlrm.model.model import DLRM, Model
from dlrm.model.networks import NetworkClass, check_network, import_network, with_network
from dlrm.model.precision import DTYPES, compute_dtype, float32_defaults, resolve_precision

__all__ = [
    "DLRM",
    "DTYPES",
    "MLP",
    "Attention",
    "Cat",
    "Cross",
    "DLRMNetwork",
    "Dot",
    "DropoutSeed",
    "Embeddings",
    "Features",
    "History",
    "Linear",
    "Model",
    "ModelSpec",
    "NetworkClass",
    "check_network",
    "compute_dtype",
    "float32_defaults",
    "import_network",
    "resolve_precision",
    "with_network",
]
