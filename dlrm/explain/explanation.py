"""One pass over a labelled file for its metrics, then each column's permutation importance."""

import statistics
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from dlrm.batch import Batch
from dlrm.config import DataConfig, load_config
from dlrm.data import READING_KEYS, Scan
from dlrm.data.encode.parser import SECONDS_A_DAY
from dlrm.data.encode.scan import IdCount
from dlrm.data.read.names import fold
from dlrm.data.rng import shuffled
from dlrm.data.threads import map_ahead
from dlrm.errors import DlrmError
from dlrm.explain.sample import Sample
from dlrm.inference.predictor import Predictor, Rows
from dlrm.metrics import Curves, MetricAccumulator, Metrics, ScoreHistogram, by_task
from dlrm.notes import log

_LOSS_SIGNS = {"auc": -1, "log_loss": 1, "rmse": 1}
"""The metrics that importance can be a loss in. The first that is defined is used."""
_DAY_STEPS_PER_LOGIT = 1024
"""Days' logits are rounded to this grid, which bounds what each day keeps."""
_NO_DAY = -(1 << 30)


class Importance(NamedTuple):
    name: str
    importance: float
    spread: float
    """The standard deviation over the shuffles."""


@dataclass(frozen=True)
class Explanation:
    label: str
    metrics: Metrics
    curves: Curves
    id_counts: Mapping[str, IdCount]
    time_column: str | None
    by_day: Mapping[str, Metrics]
    metric: str
    shuffled_rows: int
    repeats: int
    features: list[Importance]

    def unknown_ids(self) -> dict[str, float]:
        """Each column's share, the largest first."""
        shares = {name: part / whole for name, (part, whole) in self.id_counts.items() if whole}
        return dict(sorted(shares.items(), key=lambda pair: -pair[1]))

    def summary(self) -> dict[str, Any]:
        return {
            "label": self.label,
            "metric": self.metric,
            "shuffled_rows": self.shuffled_rows,
            "repeats": self.repeats,
            "features": [feature._asdict() for feature in self.features],
            "metrics": self.metrics,
            "unknown_ids": self.unknown_ids(),
            "by_day": self.by_day,
        }


class _Head:
    """A model's scores for one of its labels."""

    def __init__(self, predictor: Predictor, label: str | None) -> None:
        self._predictor, self.encoder = predictor, predictor.encoder
        names = self.encoder.settings.labels
        if label is not None and fold(label) not in map(fold, names):
            raise DlrmError(f"the run has no label {label!r}: it predicts {', '.join(names)}")
        if label is None and len(names) > 1:
            log.info("explaining %s; --label also takes %s", names[0], ", ".join(names[1:]))
        self.number = [*map(fold, names)].index(fold(label or names[0]))
        self.task = self.encoder.tasks[self.number]

    def score(self, batch: Batch) -> tuple[Tensor, Batch]:
        return list(by_task(self._predictor.score(batch), batch))[self.number]


def reading_settings(overrides: Mapping[str, Any]) -> DataConfig:
    allowed = [f"data.{key}" for key in READING_KEYS]
    for key in overrides.keys() - set(allowed):
        raise DlrmError(f"explain cannot change {key}; it takes {', '.join(allowed)}")
    return load_config(None, overrides).data


def explain(
    predictor: Predictor,
    rows: Rows,
    repeats: int,
    reading: DataConfig | None = None,
    label: str | None = None,
) -> Explanation:
    """Of one `label`, by default the first."""
    settings = predictor.encoder.settings
    head = _Head(predictor, label)
    scan = Scan(predictor.encoder, rows, labelled=True, settings=reading)
    total, days = ScoreHistogram(torch.device("cpu"), head.task), MetricAccumulator(head.task)
    sample = Sample(settings)
    for block in scan.blocks():
        logits, batch = head.score(block.rows.batch())
        total.add(logits, batch)
        is_labelled = ~np.isnan(np.atleast_2d(block.columns.labels)[head.number])
        sample.add(block.columns if is_labelled.all() else block.columns.take(is_labelled))
        if settings.timestamps:
            day = np.nan_to_num(block.columns.seconds[0] // SECONDS_A_DAY, nan=_NO_DAY)
            rounded = (logits * _DAY_STEPS_PER_LOGIT).round() / _DAY_STEPS_PER_LOGIT
            days.add(rounded, batch, day.astype(np.int64))
    predictor.log_notes(scan)
    metrics, curves = total.summary(all_reduce=lambda *_: None)
    if metrics.get("log_loss", metrics.get("rmse")) is None:
        raise DlrmError(f"{scan.source.name} has no labelled rows to explain")

    sample.finish()
    is_whole = len(sample) == metrics["rows"]
    intact = metrics if is_whole else _measure(head, sample, None, np.arange(len(sample)))
    metric = next(name for name in _LOSS_SIGNS if intact.get(name) is not None)
    log.info("shuffling each column %d times among %s rows", repeats, f"{len(sample):,}")
    return Explanation(
        label=head.task.name,
        metrics=metrics,
        curves=curves,
        id_counts=scan.id_counts,
        time_column=next(iter(settings.timestamps), None),
        by_day={str(np.datetime64(d, "D")): m for d, m in days.by_group().items() if d != _NO_DAY},
        metric=metric,
        shuffled_rows=len(sample),
        repeats=repeats,
        features=_importances(head, sample, metric, intact, repeats),
    )


def _importances(
    head: _Head, sample: Sample, metric: str, intact: Metrics, repeats: int
) -> list[Importance]:
    def loss(column: str, repeat: int) -> float:
        order = shuffled(np.arange(len(sample)), "explain", column, repeat)
        before, after = intact[metric], _measure(head, sample, column, order)[metric]
        assert before is not None and after is not None
        return _LOSS_SIGNS[metric] * (after - before)

    found, columns = [], head.encoder.settings.feature_columns()
    for column in tqdm(columns, unit=" columns", disable=None, leave=False):
        losses = [loss(column, repeat) for repeat in range(repeats)]
        found.append(Importance(column, statistics.mean(losses), statistics.stdev(losses)))
    return sorted(found, key=lambda feature: -feature.importance)


def _measure(head: _Head, sample: Sample, column: str | None, order: np.ndarray) -> Metrics:
    """All that the encoder derives from the column follows it."""
    encoder, accumulator = head.encoder, MetricAccumulator(head.task)
    blocks = sample.shuffled(column, order)
    # All are encoded first: scoring's threads stall if encoding takes a core.
    for rows in list(map_ahead(lambda block: encoder.assemble(encoder.look_up(block)), blocks)):
        accumulator.add(*head.score(rows.batch()))
    return accumulator.metrics()
