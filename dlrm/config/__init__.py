"""Typed settings, and how they are read."""

from dlrm.config.data import DataConfig
from dlrm.config.defaults import resolve_defaults
from dlrm.config.job import Config, DeviceKind, KernelName
from dlrm.config.model import Initializer, InputsConfig, ModelConfig, Normal, TablesConfig, Uniform
from dlrm.config.sources import dump_config, load_config, load_settings, parse_assignments
from dlrm.config.training import KernelRule, OptimizerConfig, OptimizerName, Precision
from dlrm.config.unused import refuse_unused_keys

__all__ = [
    "Config",
    "DataConfig",
    "DeviceKind",
    "Initializer",
    "InputsConfig",
    "KernelName",
    "KernelRule",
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
    "refuse_unused_keys",
    "resolve_defaults",
]
