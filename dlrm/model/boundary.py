"""What a network is built from, and what it is called with.

The trainer owns the tables. A network is any `torch.nn.Module` that comes after them, with
`__init__(spec, **options)` and `forward(features)`, which returns logits [samples, spec.outputs].
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from dlrm.batch import SequenceShape
from dlrm.model.dropout import DropoutSeed


@dataclass(frozen=True)
class ModelSpec:
    dense: int
    """How many dense values a sample has. It may be 0."""
    tables: tuple[str, ...]
    """The tables' names, in the order of `Features.pooled`. There may be none."""
    dim: int
    """The width of a table row."""
    outputs: int = 1
    """How many logits a sample gets: one for each label, and then one for each regression."""
    label_means: tuple[float, ...] = (0.5,)
    """Each output's mean label in the training rows, for starting values. It is not saved.

    It is 0.5 for a number that is no rate, whose mean is at a logit of 0.
    """
    seed: int = 0
    """The run's seed. Torch's own generator is already seeded with it."""
    sequences: tuple[SequenceShape, ...] = ()
    """Each history's `name`, the `table` of its candidate, and its `length`."""


class History(NamedTuple):
    vectors: Tensor
    """[samples, length, dim], the latest last. Before the first, the row for missing ids."""
    mask: Tensor
    """bool [samples, length]: where there is an id."""


@dataclass(frozen=True)
class Features:
    dense: Tensor
    """float32 [samples, dense]."""
    pooled: Tensor
    """[samples, tables, dim], in the compute precision: the sum or mean of each bag's rows."""
    dropout_seed: DropoutSeed | None = None
    """In the trainer's steps, what gives an `MLP` the same masks on any number of devices."""
    sequences: Mapping[str, History] = field(default_factory=dict)
    """By name. One that all samples share is an expanded view of one copy."""
