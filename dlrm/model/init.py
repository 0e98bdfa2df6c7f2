"""Initial values. Each block of rows is keyed on the seed, its name and its position alone."""

import math
import zlib
from collections.abc import Iterator
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from dlrm.config import Initializer, Normal, Uniform

Distribution = Normal | Uniform

_BLOCK_VALUES = 1 << 20


def _symmetric(fan: int) -> Uniform:
    return Uniform(low=-math.sqrt(1 / fan), high=math.sqrt(1 / fan))


def table_distribution(init: Initializer, rows: int) -> Distribution:
    if init == "dlrm":
        return _symmetric(rows)
    return Normal(std=1) if init == "fan_in" else init


def linear_distributions(
    init: Literal["base_rate"] | Initializer, inputs: int, outputs: int, base_bias: float
) -> dict[str, Distribution]:
    weight = Normal(std=math.sqrt(2 / (inputs + outputs)))
    if init == "base_rate":
        return {"weight": weight, "bias": Uniform(low=base_bias, high=base_bias)}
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
