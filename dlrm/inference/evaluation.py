"""Metrics over a labelled file: in all, by a column's values, and per user."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from torch import Tensor

from dlrm.batch import Batch
from dlrm.inference.output import as_text
from dlrm.metrics import MetricAccumulator, mean_auc

Scored = tuple[Tensor, Batch, pa.Table]
"""A block of rows: their logits, their encoding and their kept columns."""


class _Grouping:
    """A tally by the values of one column."""

    def __init__(self, column: str) -> None:
        self.column, self.tally = column, MetricAccumulator()
        self.numbers: dict[str, int] = {}

    def add(self, logits: Tensor, batch: Batch, kept: pa.Table) -> None:
        self.tally.add(logits, batch, self._numbered(kept[self.column]))

    def _numbered(self, values: pa.ChunkedArray) -> NDArray[np.int64]:
        encoded = as_text(values, "|").fill_null("").combine_chunks().dictionary_encode()
        numbers = [
            self.numbers.setdefault(value, len(self.numbers))
            for value in encoded.dictionary.to_pylist()
        ]
        return np.array(numbers, np.int64)[encoded.indices.to_numpy()]


def columns_needed(by: str | None, user: str | None) -> list[str]:
    return [column for column in dict.fromkeys([by, user]) if column is not None]


def evaluate(blocks: Iterable[Scored], by: str | None, user: str | None) -> dict[str, Any]:
    total = MetricAccumulator()
    groupings = {column: _Grouping(column) for column in columns_needed(by, user)}
    for logits, batch, kept in blocks:
        total.add(logits, batch)
        for grouping in groupings.values():
            grouping.add(logits, batch, kept)
    results: dict[str, Any] = total.metrics()
    if user is not None:
        results |= mean_auc(groupings[user].tally.by_group().values())
    if by is not None:
        groups = groupings[by].tally.by_group()
        named = {value: groups[number] for value, number in groupings[by].numbers.items()}
        results["by"] = dict(sorted(named.items(), key=lambda item: -(item[1]["rows"] or 0)))
    return results
