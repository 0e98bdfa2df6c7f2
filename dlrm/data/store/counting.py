"""Counts the target statistics, so that no row's own label reaches its values.

Training rows are dealt into folds, and each gets the counts of the other folds.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dlrm.data.encode.numeric import Scale, fit_scale
from dlrm.data.encode.statistics import (
    Counts,
    Group,
    KeyCombiner,
    Statistics,
    as_values,
    value_names,
)
from dlrm.data.encode.vocabulary import RESERVED_ROWS, number_keys
from dlrm.data.store.spill import Spill
from dlrm.data.store.split import FOLDS, Split
from dlrm.data.threads import map_ahead

BUDGET = 1 << 24
"""The most rows times groups that are counted, and the most combinations that are kept."""
_SCALED_ROWS = 20_000


class Counted(NamedTuple):
    stages: list[Statistics]
    """From the training rows, and then with the held-out rows too."""
    scales: list[Scale]
    first: int
    """The place in the log of the first row that was counted."""
    values: np.ndarray
    """[2 * groups, rows from `first` on]: out of fold for training rows."""


class KeyedRows(NamedTuple):
    keys: np.ndarray
    """[columns, rows]."""
    labels: np.ndarray
    folds: np.ndarray
    """`FOLDS` for a row that is held out."""


def count_groups(
    groups: Sequence[Group], tables: list[str], spill: Spill, split: Split, base: Statistics | None
) -> Counted:
    """`tables` name the lines of the keys that the statistics will be given."""
    columns = sorted({name for group in groups for name in group})
    first = max(split.log.rows - BUDGET // len(groups), 0)
    rows = read_keys(columns, spill, split, first)
    trains = rows.folds < FOLDS
    clicks = rows.labels[trains].sum(dtype=np.float64)
    rate = base.rate if base else float((clicks + 1) / (trains.sum() + 2))
    values = np.empty((2 * len(groups), len(trains)), np.float32)

    def count(n: int) -> tuple[np.ndarray, np.ndarray]:
        lines = [columns.index(name) for name in groups[n]]
        places, keys = number_keys(KeyCombiner([lines], n)(rows.keys)[0])
        sides = places + len(keys) * ~trains
        counts = sums(sides, rows.labels, 2 * len(keys)).reshape(2, len(keys), 2)
        if base:  # Where rows come again, the base's counts hold their labels.
            counts[0] += base.counts.find(keys) * ~(split.relearns & (counts[0, :, :1] > 0))
        own = in_own_fold(places, rows.folds, rows.labels) * trains[:, None]
        values[2 * n : 2 * n + 2] = as_values(counts[0][places] - own, rate)
        return keys, counts.cumsum(axis=0)

    keys, counts = zip(*map_ahead(count, range(len(groups))), strict=True)
    stages = [
        Statistics(groups, tables, rate, _with_base(np.concatenate(keys), side, base))
        for side in np.concatenate(counts, axis=1)
    ]
    some = np.flatnonzero(trains)
    scales = [
        fit_scale(name, own[some[:: len(some) // _SCALED_ROWS + 1]], "standard", 0, is_time=False)
        for name, own in zip(value_names(groups), values, strict=True)
    ]
    return Counted(stages, scales, first, values)


def _with_base(keys: np.ndarray, counts: np.ndarray, base: Statistics | None) -> Counts:
    """Adds the base's other combinations, and keeps the most frequent."""
    if base:
        others = ~np.isin(base.counts.keys, keys)
        keys = np.concatenate([keys, base.counts.keys[others]])
        counts = np.concatenate([counts, base.counts.counts[RESERVED_ROWS:][others]])
    kept = np.flatnonzero(counts[:, 0])
    if len(kept) > BUDGET:
        kept = np.sort(np.argsort(-counts[:, 0], kind="stable")[:BUDGET])
    return Counts.of(keys[kept], counts[kept])


def read_keys(columns: Sequence[str], spill: Spill, split: Split, first: int) -> KeyedRows:
    """The log's rows from `first` on."""
    tables, blocks = [spill.tables.index(name) for name in columns], []
    for block, fates in split.blocks():
        if (wanted := fates.numbers >= first).any():
            keys = np.array([spill.keys(n, block.ids[n][wanted]) for n in tables])
            blocks.append((keys, block.labels[wanted], fates.folds[wanted]))
    return KeyedRows(*(np.concatenate(arrays, axis=-1) for arrays in zip(*blocks, strict=True)))


def sums(places: np.ndarray, values: np.ndarray, size: int = 0) -> np.ndarray:
    """[places, 2]: how many there are of each, and the sum of their values."""
    return np.stack([np.bincount(places, weights, size) for weights in (None, values)], axis=1)


def in_own_fold(places: np.ndarray, folds: np.ndarray, values: np.ndarray) -> np.ndarray:
    """[rows, 2]: the `sums` of each row's place, within its own fold."""
    cells = number_keys(KeyCombiner([[0, 1]])(np.array([places, folds], np.uint64))[0])[0]
    return sums(cells, values)[cells]
