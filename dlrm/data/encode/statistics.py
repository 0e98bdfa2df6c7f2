"""Target statistics: how often an id, or a combination of ids, was seen, and how often clicked.

They tell a model about ids that are too rare to learn a table row for.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from dlrm.data.encode.vocabulary import RESERVED_ROWS, build_index

PRIOR_ROWS = 4
"""A rate is smoothed as if this many more rows had been seen, at the overall rate."""
KEY_FACTOR = 0x9E3779B97F4A7C15

Group = Sequence[str]
"""One to three id columns."""
Rate = float | list[float]


class Counts(NamedTuple):
    """Every group's combinations, in one index."""

    keys: np.ndarray
    slots: np.ndarray
    counts: np.ndarray
    """float32 [2 + keys, 2 * labels]: each label's rows and clicks, after two lines of zeros for
    what is not there. A number's clicks are the sum of its `Task.as_rates`."""

    @classmethod
    def of(cls, keys: np.ndarray, counts: np.ndarray) -> "Counts":
        padded = np.pad(counts.astype(np.float32), ((RESERVED_ROWS, 0), (0, 0)))
        return cls(keys, build_index(keys, len(keys))[0], padded)

    def find(self, keys: np.ndarray) -> np.ndarray:
        """[..., 2 * labels]: the rows and clicks of `keys` [...]."""
        from dlrm.kernels import ids

        spans = np.array([[0, 0, len(self.slots), 0, len(self.keys)]])
        places = ids.find_rows(keys.reshape(1, -1), spans, self.slots, self.keys)
        return self.counts.take(places.reshape(keys.shape), axis=0)

    def to_table(self) -> pa.Table:
        columns = self.counts[RESERVED_ROWS:].T
        suffixes = [f"_{n}" for n in range(len(columns) // 2)] if len(columns) > 2 else [""]
        names = [kind + suffix for suffix in suffixes for kind in ("rows", "clicks")]
        return pa.table([self.keys, *columns], names=["key", *names])


class Statistics:
    """`columns` name the lines of the keys that it is given. `rate` is the overall one, or with
    several labels a list of those."""

    def __init__(
        self, groups: Sequence[Group], columns: Sequence[str], rate: Rate, counts: Counts
    ) -> None:
        self.groups, self.rate, self.counts = groups, rate, counts
        self._combine = KeyCombiner([[columns.index(name) for name in group] for group in groups])

    def values(self, keys: np.ndarray) -> np.ndarray:
        """From ids' keys [columns, rows] to [values, rows], in the order of `value_names`."""
        found = self.counts.find(self._combine(keys))
        values = as_values(found, self.rate)
        return values.reshape(len(self.groups) * values.shape[1], keys.shape[1])


def value_names(groups: Sequence[Group], labels: Sequence[str]) -> list[str]:
    rates = [f"rate:{label}" for label in labels] if len(labels) > 1 else ["rate"]
    return [f"{'*'.join(group)}:{kind}" for group in groups for kind in ("count", *rates)]


class KeyCombiner:
    """From keys [columns, rows] to [groups, rows], for groups given as lines of the keys.

    Group `n`'s key starts as `first + n + 1`, and takes in each id's as `k * KEY_FACTOR + key`.
    """

    def __init__(self, groups: Sequence[Sequence[int]], first: int = 0) -> None:
        powers = [KEY_FACTOR**n % 2**64 for n in range(4)]
        width = max(map(len, groups))
        self._lines = np.array([[*group, 0, 0][:width] for group in groups])
        factors = [[*powers[len(group) - 1 :: -1], 0, 0][:width] for group in groups]
        starts = [n * powers[len(group)] % 2**64 for n, group in enumerate(groups, first + 1)]
        self._factors, self._starts = (np.array(a, np.uint64)[..., None] for a in (factors, starts))

    def __call__(self, keys: np.ndarray) -> np.ndarray:
        return (keys[self._lines] * self._factors).sum(axis=1) + self._starts


def as_values(counts: np.ndarray, rate: Rate) -> np.ndarray:
    """From [..., rows, 2 * labels] to [..., 1 + labels, rows]: the log of the largest count, and
    each label's smoothed log-odds."""
    values = [functools.reduce(np.maximum, np.moveaxis(counts[..., ::2], -1, 0)) + 1]
    for n, own in enumerate(rate if isinstance(rate, list) else [rate]):
        rows, clicks = counts[..., 2 * n], counts[..., 2 * n + 1]
        values.append((clicks + PRIOR_ROWS * own) / (rows - clicks + PRIOR_ROWS * (1 - own)))
    return np.log(np.stack(values, axis=-2), dtype=np.float32)
