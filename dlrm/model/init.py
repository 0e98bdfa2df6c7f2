"""Initial values. Each block of rows is keyed on the seed, its name and its position alone."""

import math
import zlib
from collections.abc import Iterator
from typing import Literal

import numpy as np
import torch
from torch import Tensor, nn

from dlrm.config import Initializer, Normal, Uniform
from dlrm.model.mlp import Linear

Distribution = Normal | Uniform

_BLOCK_VALUES = 1 << 20


def _symmetric(fan: int) -> Uniform:
    return Uniform(low=-math.sqrt(1 / fan), high=math.sqrt(1 / fan))


def table_distribution(init: Initializer, rows: int) -> Distribution:
    if init == "dlrm":
        return _symmetric(rows)
    return Normal(std=1) if init == "fan_in" else init


def initialize_linears(
    network: nn.Module, init: Literal["base_rate"] | Initializer, seed: int
) -> None:
    """Draws the parameters of every fused `Linear` in `network`."""
    for name, layer in network.named_modules():
        if isinstance(layer, Linear):
            distributions = _linear_distributions(init, layer.inputs, layer.outputs)
            for key, value in layer.named_parameters():
                path = f"{name.replace('.', '/')}/{key}"
                for start, block in draw(distributions[key], value.shape, seed, path):
                    value.detach()[start : start + len(block)] = block


def _linear_distributions(
    init: Literal["base_rate"] | Initializer, inputs: int, outputs: int
) -> dict[str, Distribution]:
    weight = Normal(std=math.sqrt(2 / (inputs + outputs)))
    if init == "base_rate":
        return {"weight": weight, "bias": Uniform(low=0, high=0)}
    if init == "dlrm":
        return {"weight": weight, "bias": Normal(std=math.sqrt(1 / outputs))}
    return dict.fromkeys(("weight", "bias"), _symmetric(inputs) if init == "fan_in" else init)


def draw(
    distribution: Distribution, shape: tuple[int, ...], seed: int, name: str
) -> Iterator[tuple[int, Tensor]]:
    """A value's rows in blocks, each with its first row, so that nobody needs all of it at once."""
    rows, *rest = shape
    block_rows = max(_BLOCK_VALUES // math.prod(rest), 1)
    for start in range(0, rows, block_rows):
        random = np.random.default_rng([seed, zlib.crc32(name.encode()), start])
        size = (min(block_rows, rows - start), *rest)
        if isinstance(distribution, Normal):
            block = random.standard_normal(size, np.float32)
            scale, shift = distribution.std, distribution.mean
        else:
            block = random.random(size, np.float32)
            scale, shift = distribution.high - distribution.low, distribution.low
        block *= scale
        block += shift
        yield start, torch.from_numpy(block)
