"""Scores several requests in one call of the model, each as `predict` would score it alone."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import torch

from dlrm.data import Scan
from dlrm.data.encode.rows import Rows
from dlrm.errors import DlrmError
from dlrm.inference.predictor import Predictor
from dlrm.serving.limits import Query
from dlrm.serving.merging import merged_table, plain_rows
from dlrm.serving.monitoring import Monitor

Answer = dict[str, list[float]]
"""A list for each output column."""


class UnreadableRowsError(Exception):
    """The request is at fault, and not the model."""


def score_together(
    predictor: Predictor, queries: Sequence[Query], monitor: Monitor
) -> list[Answer | Exception]:
    encoding = _Encoding(predictor, queries, monitor)
    scored = [predictor.score(rows.batch()) for rows in _batches(encoding.blocks)]
    for each in scored:
        monitor.batch_rows.observe(len(each))
    logits = scored[0] if len(scored) == 1 else torch.cat([predictor.no_logits(), *scored])
    answers = dict[int, Answer | Exception](encoding.errors)
    outputs, start = predictor.outputs(logits), 0
    for place, size in encoding.sizes.items():
        answers[place] = {name: v[start : start + size].tolist() for name, v in outputs.items()}
        start += size
    return [answers[place] for place in range(len(queries))]


def _batches(blocks: Sequence[Rows]) -> Iterator[Rows]:
    """A history that candidates share is looked up once only if they are scored by themselves."""
    for is_alone, run in itertools.groupby(blocks, lambda block: block.shares_a_sequence):
        like = list(run)
        yield from like if is_alone else [Rows.joined(like)]


class _Encoding:
    """The readable queries' rows end to end, in the order of `sizes`. Keys are queries' places."""

    def __init__(self, predictor: Predictor, queries: Sequence[Query], monitor: Monitor) -> None:
        self._predictor, self._queries, self._monitor = predictor, queries, monitor
        self._settings = predictor.encoder.settings
        self.blocks: list[Rows] = []
        self.sizes: dict[int, int] = {}
        self.errors: dict[int, Exception] = {}
        self._plain: dict[int, list[dict[str, Any]]] = {}
        for place, query in enumerate(queries):
            if rows := plain_rows(query, self._settings):
                self._plain[place] = rows
            else:
                self._add_alone(place)
        if self._plain:
            self._add_merged(list(self._plain))

    def _add_merged(self, places: list[int]) -> None:
        """Halves the group until each part can be read as one table."""
        if len(places) == 1:
            return self._add_alone(places[0])
        with suppress(Exception):  # It comes again once its query is alone.
            rows = [row for place in places for row in self._plain[place]]
            if (table := merged_table(rows, self._settings)) is not None:
                self._add(table)
                self.sizes |= {place: len(self._plain[place]) for place in places}
                return None
        self._add_merged(places[: len(places) // 2])
        return self._add_merged(places[len(places) // 2 :])

    def _add_alone(self, place: int) -> None:
        try:
            self.sizes[place] = self._add(self._queries[place].rows)
        except DlrmError as error:
            self.errors[place] = UnreadableRowsError(str(error))
        except Exception as error:  # A fault of ours still spoils no other request.
            self.errors[place] = error

    def _add(self, rows: Any) -> int:
        """Adds all of the rows or none, and returns how many."""
        scan = Scan(self._predictor.encoder, rows, labelled=False)
        blocks = [block.rows for block in scan.blocks()]
        self._predictor.log_notes(scan)
        self._monitor.count_ids(self._predictor, scan.id_counts)
        self.blocks += blocks
        return sum(len(block.dense) for block in blocks)
