"""Finds the id columns, pairs and triples whose rare values say something new about the label."""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from dlrm.config import DataConfig
from dlrm.data.encode.statistics import PRIOR_ROWS, KeyCombiner
from dlrm.data.encode.vocabulary import number_keys
from dlrm.data.read.names import match_columns
from dlrm.data.store.counting import BUDGET, KeyedRows, in_own_fold, read_keys, sums
from dlrm.data.store.spill import Spill
from dlrm.data.store.split import FOLDS, Split
from dlrm.data.threads import map_ahead
from dlrm.tasks import Task

_MOST_GROUPS, _MOST_PAIRED, _MOST_EXTENDED = 64, 32, 8
_MOST_ROWS, _MOST_CELLS = 200_000, 1 << 22
_RARE_ROWS, _LEAST_RARE_SHARE = 200, 1 / 3
_LEAST_SCORE, _COUNT_HANDICAP = 3, 1
"""In standard errors. A count may tell in either direction, and so passes more often by chance."""
_LEAST_CLICKS_TO_PAIR = 500
"""With fewer, the best of hundreds of pairs is the luckiest."""

Lines = tuple[int, ...]
"""A group's columns, as lines of the keys."""


def choose_groups(
    settings: DataConfig, tasks: Sequence[Task], spill: Spill, split: Split
) -> list[list[str]]:
    """Those that are stated, or else the best, judged on the latest training rows.

    Several labels choose in turn, and each gets its rates for all the groups.
    """
    columns = [name for name in settings.categorical if name not in spill.hashed]
    if settings.statistics != "auto":
        among = "data.statistics takes unhashed id columns, but their list"
        return [[*match_columns(among, columns, group).values()] for group in settings.statistics]
    if not columns or not (most := min(BUDGET // split.log.rows, _MOST_GROUPS)):
        return []
    candidates = len(columns) + math.comb(min(len(columns), _MOST_PAIRED), 2)
    count = min(_MOST_ROWS, _MOST_CELLS // candidates, split.log.rows - split.held_out)
    last = split.log.rows - split.held_out * (split.how == "tail")
    rows = read_keys(columns, tasks, spill, split, last - count)
    found = []
    for labels in rows.labels:
        used = (rows.folds < FOLDS) & ~np.isnan(labels)
        if len(np.unique(labels[used])) > 1:
            own = KeyedRows(*(array[..., used] for array in rows._replace(labels=labels[None])))
            found.append(_Search(own, count / split.log.rows).run())
    in_turn = dict.fromkeys(filter(None, itertools.chain(*itertools.zip_longest(*found))))
    return [[columns[line] for line in group] for group in list(in_turn)[:most]]


class _Search:
    """Scores each candidate against what a linear fit to the smaller ones leaves unexplained."""

    def __init__(self, rows: KeyedRows, share_of_log: float) -> None:
        self._rows, self._rare_rows = rows, max(_RARE_ROWS * share_of_log, 4)
        # The more rows the model has beyond these, the more it learns without help.
        self._least_score = _LEAST_SCORE - math.log(share_of_log, 3)
        self._errors = rows.labels[0] - rows.labels[0].mean()
        self._distinct: dict[Lines, int] = {}

    def run(self) -> list[Lines]:
        singles: list[Lines] = [(line,) for line in range(len(self._rows.keys))]
        values, is_rare = self._values(singles)
        # Tables learn the frequent ids, so only the rare ones count.
        chosen = self._best(singles, values * is_rare, is_rare, values * ~is_rare)
        if (
            min((self._rows.labels > 0).sum(), (self._rows.labels < 1).sum())
            < _LEAST_CLICKS_TO_PAIR
        ):
            return chosen
        strongest = np.argsort(-np.abs(values[0] @ self._errors), kind="stable")[:_MOST_PAIRED]
        smaller = paired = [singles[line] for line in strongest]
        known = values[:, strongest]
        for size in 2, 3:
            joined = {tuple(sorted({*a, *b})) for a, b in itertools.product(smaller, paired)}
            if not (groups := sorted(group for group in joined if len(group) == size)):
                break
            values, is_rare = self._values(groups)
            best = self._best(groups, values, is_rare, known)[: _MOST_GROUPS // 2]
            known = np.hstack([known, values[:, [groups.index(group) for group in best]]])
            chosen, smaller = chosen + best, best[:_MOST_EXTENDED]
        return chosen

    def _values(self, groups: Sequence[Lines]) -> tuple[np.ndarray, np.ndarray]:
        """[2, groups, rows]: the mean error and the log count of like rows in other folds. And
        [groups, rows]: whether those are few."""

        def values(group: Lines) -> np.ndarray:
            places, keys = number_keys(KeyCombiner([group])(self._rows.keys)[0])
            self._distinct[group] = len(keys)
            own = in_own_fold(places, self._rows.folds, amounts := [None, self._errors])
            count, total = (sums(places, amounts)[places] - own).T.astype(np.float32)
            return np.stack([total / (count + PRIOR_ROWS), np.log1p(count)])

        found = np.stack(list(map_ahead(values, groups)), axis=1)
        return found, found[1] < np.log1p(self._rare_rows)

    def _best(
        self, groups: Sequence[Lines], values: np.ndarray, is_rare: np.ndarray, known: np.ndarray
    ) -> list[Lines]:
        known = np.vstack([*known, np.ones_like(self._errors)])
        both = np.vstack([*values, self._errors])
        gram, products = (np.float64(known @ other.T) for other in (known, both))
        both -= np.linalg.lstsq(gram, products, rcond=1e-7)[0].T.astype(np.float32) @ known
        gains = (both[:-1] * both[-1]).reshape(values.shape)
        of_rate, of_count = gains.sum(axis=2) / (np.linalg.norm(gains, axis=2) + 1e-3)
        # Rounded, so that hosts whose sums differ in the last bits choose alike.
        scores = np.round(np.maximum(of_rate, np.abs(of_count) - _COUNT_HANDICAP), 2)
        are_sparse = is_rare.mean(axis=1) >= _LEAST_RARE_SHARE
        ranked = [
            n
            for n in np.argsort(-scores, kind="stable")
            if are_sparse[n] and self._adds_values(groups[n])
        ]
        return [groups[n] for n in ranked if scores[n] > self._least_score]

    def _adds_values(self, group: Lines) -> bool:
        """A video's author adds nothing to the video."""
        parts = itertools.combinations(group, len(group) - 1)
        return all(1.02 * self._distinct.get(part, 0) < self._distinct[group] for part in parts)
