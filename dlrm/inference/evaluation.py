"""Metrics over a labelled file: in all, by a column's values, and per user."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from torch import Tensor

from dlrm.batch import Batch
from dlrm.data import as_written, natural_order
from dlrm.errors import DlrmError
from dlrm.metrics import MetricAccumulator, Metrics, by_task, mean_auc, ranked
from dlrm.tasks import Task, by_label

Scored = tuple[Tensor, Batch, pa.Table]
"""A block of rows: their logits, their encoding and their kept columns."""


class _Grouping:
    """Metrics for each combination of some columns' values."""

    def __init__(self, columns: tuple[str, ...], task: Task) -> None:
        self.columns, self.accumulator = columns, MetricAccumulator(task)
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


def evaluate(
    blocks: Iterable[Scored], tasks: Sequence[Task], by: str | None, user: str | None
) -> dict[str, Any]:
    if user is not None and not any(task.is_binary for task in tasks):
        raise DlrmError("--user gives the AUC within each user, which a regression does not have")
    evaluations = [_Evaluation(task, by, user if task.is_binary else None) for task in tasks]
    for logits, batch, kept in blocks:
        for evaluation, own in zip(evaluations, by_task(logits, batch), strict=True):
            evaluation.add(*own, kept)
    return by_label(tasks, [evaluation.results() for evaluation in evaluations])


class _Evaluation:
    """Of one label."""

    def __init__(self, task: Task, by: str | None, user: str | None) -> None:
        self._by, self._user, self._total = by, user, MetricAccumulator(task)
        wanted = [(by,), (user,), (by, user)]
        self._groupings = {c: _Grouping(tuple(map(str, c)), task) for c in wanted if None not in c}

    def add(self, logits: Tensor, batch: Batch, kept: pa.Table) -> None:
        self._total.add(logits, batch)
        for grouping in self._groupings.values():
            grouping.add(logits, batch, kept)

    def results(self) -> dict[str, Any]:
        by, user, groupings = self._by, self._user, self._groupings
        results: dict[str, Any] = self._total.metrics()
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
