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
from dlrm.tasks import Task, is_one_binary

BUDGET = 1 << 24
"""The most rows times groups that are counted, and the most combinations that are kept."""
_SCALED_ROWS = 20_000
_LEAST_COUNT_SPREAD = 1.0
"""Scoring also counts the held-out rows and later days. Where ids are about equally frequent, the
small spread of their log counts would turn that rise into many deviations."""


class Counted(NamedTuple):
    stages: list[Statistics]
    """From the training rows, and then with the held-out rows too."""
    scales: list[Scale]
    first: int
    """The place in the log of the first row that was counted."""
    values: np.ndarray
    """[values, rows from `first` on]: out of fold for training rows."""


class KeyedRows(NamedTuple):
    keys: np.ndarray
    """[columns, rows]."""
    labels: np.ndarray
    """[labels, rows]: from 0 to 1, or NaN where missing."""
    folds: np.ndarray
    """`FOLDS` for a row that is held out."""
    is_new: np.ndarray


def count_groups(
    groups: Sequence[Group],
    tables: list[str],
    tasks: Sequence[Task],
    spill: Spill,
    split: Split,
    base: Statistics | None,
) -> Counted:
    """`tables` name the lines of the keys that the statistics will be given."""
    columns = sorted({name for group in groups for name in group})
    first = max(split.log.rows - BUDGET // len(groups), 0)
    rows = read_keys(columns, tasks, spill, split, first)
    trains = rows.folds < FOLDS
    # Each label's rows and clicks. None stands for ones, which are faster to count.
    amounts: list[np.ndarray | None] = []
    rates = []
    for labels in rows.labels:
        is_known, clicks = ~np.isnan(labels), np.nan_to_num(labels)
        amounts += [None if is_known.all() else is_known, clicks]
        total = clicks[trains].sum(dtype=np.float64)
        rates.append(float((total + 1) / (is_known[trains].sum() + 2)))
    rate = base.rate if base else rates if len(tasks) > 1 else rates[0]
    if first and split.relearns:  # The uncounted rows' labels may be anywhere in its counts.
        base = None
    values = np.empty((len(groups), 1 + len(tasks), len(trains)), np.float32)

    def count(n: int) -> tuple[np.ndarray, np.ndarray]:
        lines = [columns.index(name) for name in groups[n]]
        places, keys = number_keys(KeyCombiner([lines], n)(rows.keys)[0])
        sides = places + len(keys) * ~trains
        counts = sums(sides, amounts, 2 * len(keys)).reshape(2, len(keys), len(amounts))
        if base:  # Where rows come again, the base's counts hold their labels.
            come_again = np.bincount(places, ~rows.is_new, len(keys)) > 0
            counts[0] += base.counts.find(keys) * ~come_again[:, None]
        own = in_own_fold(places, rows.folds, amounts) * trains[:, None]
        values[n] = as_values(counts[0][places] - own, rate)
        if not is_one_binary(tasks):  # As large as the counts of all folds, which scoring gets.
            values[n, 0, trains] = np.log1p(np.expm1(values[n, 0, trains]) * FOLDS / (FOLDS - 1))
        return keys, counts.cumsum(axis=0)

    keys, counts = zip(*map_ahead(count, range(len(groups))), strict=True)
    stages = [
        Statistics(groups, tables, rate, _with_base(np.concatenate(keys), side, base))
        for side in np.concatenate(counts, axis=1)
    ]
    some, lines = np.flatnonzero(trains), values.reshape(-1, len(trains))
    scales = [
        fit_scale(name, own[some[:: len(some) // _SCALED_ROWS + 1]], "standard", 0, is_time=False)
        for name, own in zip(value_names(groups, [t.name for t in tasks]), lines, strict=True)
    ]
    for n in range(0, len(scales), 1 + len(tasks)):
        scales[n] = scales[n]._replace(spread=max(scales[n].spread, _LEAST_COUNT_SPREAD))
    return Counted(stages, scales, first, lines)


def _with_base(keys: np.ndarray, counts: np.ndarray, base: Statistics | None) -> Counts:
    """Adds the base's other combinations, and keeps the most frequent."""
    if base:
        others = ~np.isin(base.counts.keys, keys)
        keys = np.concatenate([keys, base.counts.keys[others]])
        counts = np.concatenate([counts, base.counts.counts[RESERVED_ROWS:][others]])
    kept = np.flatnonzero(rows := counts[:, ::2].max(axis=1))
    if len(kept) > BUDGET:
        kept = np.sort(np.argsort(-rows, kind="stable")[:BUDGET])
    return Counts.of(keys[kept], counts[kept])


def read_keys(
    columns: Sequence[str], tasks: Sequence[Task], spill: Spill, split: Split, first: int
) -> KeyedRows:
    """The log's rows from `first` on."""
    tables, blocks = [spill.tables.index(name) for name in columns], []
    for block, fates in split.blocks():
        if (wanted := fates.numbers >= first).any():
            keys = np.array([spill.keys(n, block.ids[n][wanted]) for n in tables])
            labels = zip(tasks, np.atleast_2d(block.labels), strict=True)
            rates = np.array([task.as_rates(own[wanted]) for task, own in labels])
            blocks.append((keys, rates, fates.folds[wanted], fates.is_new[wanted]))
    return KeyedRows(*(np.concatenate(arrays, axis=-1) for arrays in zip(*blocks, strict=True)))


def sums(places: np.ndarray, values: Sequence[np.ndarray | None], size: int = 0) -> np.ndarray:
    """[places, values]: each place's sum of each of the values. None counts its rows."""
    return np.stack([np.bincount(places, weights, size) for weights in values], axis=1)


def in_own_fold(
    places: np.ndarray, folds: np.ndarray, values: Sequence[np.ndarray | None]
) -> np.ndarray:
    """[rows, values]: the `sums` of each row's place, within its own fold."""
    cells = number_keys(KeyCombiner([[0, 1]])(np.array([places, folds], np.uint64))[0])[0]
    return sums(cells, values)[cells]
