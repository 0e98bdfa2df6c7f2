"""Typed settings, and how they are read."""

from dlrm.config.data import DataConfig
from dlrm.config.defaults import sized_for
from dlrm.config.job import Config, DeviceKind, KernelName
from dlrm.config.model import Initializer, InputsConfig, ModelConfig, Normal, TablesConfig, Uniform
from dlrm.config.sources import dump_config, load_config, load_settings, parse_assignments
from dlrm.config.training import OptimizerConfig, OptimizerName, Precision

__all__ = [
    "Config",
    "DataConfig",
    "DeviceKind",
    "Initializer",
    "InputsConfig",
    "KernelName",
    "ModelConfig",
    "Normal",
    "OptimizerConfig",
    "OptimizerName",
    "Precision",
    "TablesConfig",
    "Uniform",
    "dump_config",
    "load_config",
    "load_settings",
    "parse_assignments",
    "sized_for",
]
