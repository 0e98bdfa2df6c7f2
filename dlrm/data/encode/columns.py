"""A block's values by role, as NumPy arrays: what the parser makes and the encoder takes."""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from dlrm.data.encode.rows import gather_runs


class Columns(NamedTuple):
    """A block's values. Ids are first their keys, then their places in a dictionary or a table."""

    numbers: np.ndarray
    """float32 [`number_columns`, rows], NaN where missing."""
    seconds: np.ndarray
    """float64 [timestamp columns, rows], NaN where missing."""
    ids: np.ndarray
    """[categorical columns and then each timestamp's day, rows]."""
    lengths: np.ndarray
    """int32 [list columns and then sequences, rows]."""
    items: np.ndarray
    """The lists' ids, one column after another."""
    labels: np.ndarray
    weights: np.ndarray
    users: np.ndarray
    """[rows] each: float32, float32 and int64 keys, or empty where they are not read. Several
    labels are [labels, rows]. One that is missing is NaN."""
    statistics: np.ndarray
    """float32 [values, rows], once the ids have been looked up."""
    item_weights: np.ndarray
    """float32 beside `items` if any list is weighted, and otherwise empty."""

    def by_table(self) -> list[tuple[np.ndarray | None, np.ndarray]]:
        """For each of `id_columns`, its bag lengths, where it has them, and its ids."""
        return [*((None, ids) for ids in self.ids), *zip(self.lengths, self.lists(), strict=True)]

    def lists(self, field: str = "items") -> list[np.ndarray]:
        """Each list column's `items`, or its `item_weights`."""
        ends = list(itertools.accumulate(map(np.sum, self.lengths), initial=0))
        return [getattr(self, field)[start:stop] for start, stop in itertools.pairwise(ends)]

    def runs(self, starts: np.ndarray, lengths: np.ndarray) -> dict[str, np.ndarray]:
        """The fields for the lists that begin at these places in `items`."""
        runs, weights = (starts.ravel(), lengths.ravel()), self.item_weights
        weights = gather_runs(weights, *runs) if len(weights) else weights
        return {
            "lengths": lengths,
            "items": gather_runs(self.items, *runs),
            "item_weights": weights,
        }

    def take(self, chosen: np.ndarray) -> "Columns":
        """The rows that the mask marks."""
        rows = np.flatnonzero(chosen)
        by_row = self._replace(items=chosen, item_weights=chosen)
        taken = Columns(*(a.take(rows, -1) if a.shape[-1] else a for a in by_row))
        starts = (self.lengths.cumsum().reshape(self.lengths.shape) - self.lengths)[:, rows]
        return taken._replace(**self.runs(starts, taken.lengths))

    def renumbered(self, renumber: Callable[[int, np.ndarray, np.ndarray], object]) -> "Columns":
        """With other ids, which `renumber(table, ids, out)` writes."""
        ids, items = (np.empty(array.shape, np.int32) for array in (self.ids, self.items))
        new = self._replace(ids=ids, items=items)
        for table, (old, out) in enumerate(zip(self.by_table(), new.by_table(), strict=True)):
            renumber(table, old[1], out[1])
        return new
