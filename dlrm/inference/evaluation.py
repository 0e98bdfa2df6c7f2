"""Metrics over a labelled file: in all, by a column's values, and per user."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa
from torch import Tensor

from dlrm.batch import Batch
from dlrm.data import as_written, natural_order
from dlrm.metrics import MetricAccumulator, Metrics, mean_auc, ranked

Scored = tuple[Tensor, Batch, pa.Table]
"""A block of rows: their logits, their encoding and their kept columns."""


class _Grouping:
    """Metrics for each combination of some columns' values."""

    def __init__(self, columns: tuple[str, ...]) -> None:
        self.columns, self.accumulator = columns, MetricAccumulator()
        self._numbers: dict[tuple[str, ...], int] = {}

    def add(self, logits: Tensor, batch: Batch, kept: pa.Table) -> None:
        texts = [as_written(kept[name], "|").fill_null("") for name in self.columns]
        coded = [text.dictionary_encode() for text in texts]
        sizes = [len(each.dictionary) for each in coded]
        codes = np.ravel_multi_index([each.indices.to_numpy() for each in coded], sizes)
        _, firsts, places = np.unique(codes, return_index=True, return_inverse=True)
        groups = zip(*(text.take(firsts).to_pylist() for text in texts), strict=True)
        numbers = [self._numbers.setdefault(group, len(self._numbers)) for group in groups]
        self.accumulator.add(logits, batch, np.array(numbers, np.int64)[places])

    def metrics(self) -> dict[tuple[str, ...], Metrics]:
        by_number = self.accumulator.by_group()
        return {group: by_number[number] for group, number in self._numbers.items()}


def columns_needed(by: str | None, user: str | None) -> list[str]:
    return [column for column in dict.fromkeys([by, user]) if column is not None]


def evaluate(blocks: Iterable[Scored], by: str | None, user: str | None) -> dict[str, Any]:
    total = MetricAccumulator()
    wanted = [(by,), (user,), (by, user)]
    groupings = {c: _Grouping(tuple(map(str, c))) for c in wanted if None not in c}
    for logits, batch, kept in blocks:
        total.add(logits, batch)
        for grouping in groupings.values():
            grouping.add(logits, batch, kept)
    results: dict[str, Any] = total.metrics()
    if user is not None:
        results |= mean_auc([groupings[user,].accumulator.ranked_groups()])
    if by is not None:
        groups = {value: metrics for (value,), metrics in groupings[by,].metrics().items()}
        users = defaultdict(list)
        for (value, _), metrics in groupings[by, user].metrics().items() if user else []:
            users[value].append(ranked(metrics))
        results["by"] = {
            value: groups[value] | (mean_auc(users[value]) if user else {})
            for value in _in_order(groups)
        }
    return results


def _in_order(values: Iterable[str]) -> list[str]:
    try:
        return sorted(values, key=lambda value: float(value or "inf"))
    except ValueError:
        return sorted(values, key=natural_order)
