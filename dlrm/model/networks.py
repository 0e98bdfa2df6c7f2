"""Finds, checks and builds a network's class: the built-in one, or the caller's own."""

import inspect
import pkgutil
import sys
from pathlib import Path

import torch
from torch import Tensor, nn

from dlrm.config import Config, load_config
from dlrm.config.model import DLRM_KEYS
from dlrm.errors import DlrmError
from dlrm.model.boundary import ModelSpec
from dlrm.model.dlrm import DLRMNetwork
from dlrm.model.ensemble import Ensemble
from dlrm.model.precision import float32_defaults

NetworkClass = type[nn.Module] | None
"""None stands for the built-in network."""


def import_network(given: NetworkClass | str) -> NetworkClass:
    """The class itself, given it or its `module:Class`. Never pass a name that a run holds."""
    found: object = given
    if isinstance(given, str):
        if ":" not in given:
            raise DlrmError(f"--model takes package.module:Class, not {given!r}")
        if str(Path.cwd()) not in sys.path:
            sys.path.append(str(Path.cwd()))
        try:
            found = pkgutil.resolve_name(given)
        except (ImportError, AttributeError, ValueError) as error:
            raise DlrmError(f"could not import --model {given}: {error}") from error
    if found is None or (isinstance(found, type) and issubclass(found, nn.Module)):
        return found
    raise DlrmError(f"--model takes a subclass of torch.nn.Module, not a {type(found).__name__}")


def with_network(config: Config, network: NetworkClass) -> Config:
    """`config` with the class's name recorded, unless it already has one to be held against."""
    if network is not None and config.model.network is None:
        config = load_config(config, {"model.network": network.__name__})
    check_network(config, network)
    return config


def check_network(config: Config, network: NetworkClass) -> None:
    recorded, given = config.model.network, network and network.__name__
    if recorded == given:
        return
    if recorded is None:
        raise DlrmError(f"this run has the built-in network, not {given}: leave --model out")
    raise DlrmError(
        f"this run's network is the class {recorded}"
        + (f", not {given}" if given else ", and a run never imports code")
        + f": name it with --model MODULE:{recorded}, or with model={recorded} in Python"
    )


def build_network(network: NetworkClass, spec: ModelSpec, config: Config) -> nn.Module:
    """The network on the CPU, with the same starting weights in every process."""
    check_network(config, network)
    options = config.model.model_dump(include={"options"})["options"]
    if network is None:
        network = Ensemble if (config.model.members or 1) > 1 else DLRMNetwork
        options = config.model.model_dump(include=set(DLRM_KEYS))
    try:
        inspect.signature(network).bind(spec, **options)
    except TypeError as error:
        raise DlrmError(f"cannot call {network.__name__}(spec, **model.options): {error}") from None
    with float32_defaults(), torch.random.fork_rng([]):
        torch.default_generator.manual_seed(spec.seed)
        module = network(spec, **options)
    _check_state(module)
    return module


def _check_state(network: nn.Module) -> None:
    for name, value in network.state_dict(keep_vars=True).items():
        problem = None
        if name.startswith("tables."):
            problem = "is under `tables`, which names the embedding tables: rename it"
        elif not isinstance(value, Tensor):
            problem = "is not a tensor, and checkpoints hold only tensors"
        elif nn.parameter.is_lazy(value):
            problem = "is lazy: state its size, from the spec"
        elif value.requires_grad and value.dtype != torch.float32:
            problem = f"is {value.dtype}, but trained weights are float32: see training.precision"
        if problem:
            raise DlrmError(f"{type(network).__name__}'s {name} {problem}")
