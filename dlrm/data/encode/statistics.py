"""Target statistics: how often an id, or a combination of ids, was seen, and how often clicked.

They tell a model about ids that are too rare to learn a table row for.
"""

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


class Counts(NamedTuple):
    """Every group's combinations, in one index."""

    keys: np.ndarray
    slots: np.ndarray
    counts: np.ndarray
    """float32 [2 + keys, 2]: rows and clicks, after two lines of zeros for what is not there."""

    @classmethod
    def of(cls, keys: np.ndarray, counts: np.ndarray) -> "Counts":
        padded = np.pad(counts.astype(np.float32), ((RESERVED_ROWS, 0), (0, 0)))
        return cls(keys, build_index(keys, len(keys))[0], padded)

    def find(self, keys: np.ndarray) -> np.ndarray:
        """[..., 2]: the rows and clicks of `keys` [...]."""
        from dlrm.kernels import ids

        spans = np.array([[0, 0, len(self.slots), 0, len(self.keys)]])
        places = ids.find_rows(keys.reshape(1, -1), spans, self.slots, self.keys)
        return self.counts.take(places.reshape(keys.shape), axis=0)

    def to_table(self) -> pa.Table:
        rows, clicks = self.counts[RESERVED_ROWS:].T
        return pa.table({"key": self.keys, "rows": rows, "clicks": clicks})


class Statistics:
    """`columns` name the lines of the keys that it is given."""

    def __init__(
        self, groups: Sequence[Group], columns: Sequence[str], rate: float, counts: Counts
    ) -> None:
        self.groups, self.rate, self.counts = groups, rate, counts
        self._combine = KeyCombiner([[columns.index(name) for name in group] for group in groups])

    def values(self, keys: np.ndarray) -> np.ndarray:
        """From ids' keys [columns, rows] to [2 * groups, rows], in the order of `value_names`."""
        found = self.counts.find(self._combine(keys))
        return as_values(found, self.rate).reshape(2 * len(self.groups), keys.shape[1])


def value_names(groups: Sequence[Group]) -> list[str]:
    return [f"{'*'.join(group)}:{kind}" for group in groups for kind in ("count", "rate")]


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


def as_values(counts: np.ndarray, rate: float) -> np.ndarray:
    """From [..., rows, 2] to [..., 2, rows]: the log of the count, and the smoothed log-odds."""
    rows, clicks = counts[..., 0], counts[..., 1]
    odds = (clicks + PRIOR_ROWS * rate) / (rows - clicks + PRIOR_ROWS * (1 - rate))
    return np.log(np.stack([rows + 1, odds], axis=-2), dtype=np.float32)
