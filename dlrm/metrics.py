"""AUC, log loss and the other metrics, over any number of rows in bounded memory."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dlrm.auc import auc, aucs
from dlrm.batch import Batch
from dlrm.kernels.allocation import zeros
from dlrm.tasks import CLICK, Task, task_columns

Metrics = dict[str, float | int | None]
Floats = NDArray[np.float64]
Ranked = tuple[float, float, int]
"""Over the groups that have both classes: the sums of AUC times rows and of rows, and the count."""

# Logits are ranked on a grid: within ±32, in steps of 1/65,536.
_STEPS_PER_LOGIT = 1 << 16
_BINS = 64 * _STEPS_PER_LOGIT
_MERGE_AFTER_ROWS = 1 << 20
HISTOGRAM_BYTES = _BINS * 2 * 8


class _Bins(NamedTuple):
    """Sums over the rows that share a key, which is `group * _BINS + logit bin`."""

    keys: NDArray[np.int64]
    sums: Floats
    """[5, keys]: rows, and the weighted clicks, other rows, probability and log loss.

    For a number `y`: rows, and the weighted `y`, `1 - y`, prediction and squared error, and then
    the absolute error and the square of `y`. All are in standard deviations from the task's mean.
    """

    def metrics(self, task: Task) -> Metrics:
        if not task.is_binary:
            return _errors(task, self.sums.sum(1))
        return _metrics(self.keys % _BINS, self.sums[1], self.sums[2], self.sums.sum(1))


class Curves(NamedTuple):
    """The weight of clicks and of other rows by score, lowest score first.

    For a number: the predictions, the weighted sum of the labels, and the weight less that sum.
    """

    probabilities: Floats
    clicks: Floats
    others: Floats


def by_task(logits: Tensor, batch: Batch) -> Iterator[tuple[Tensor, Batch]]:
    """Each task's logits, and the batch with only its labels."""
    assert batch.labels is not None
    for own, labels in zip(task_columns(logits), task_columns(batch.labels), strict=True):
        yield own, replace(batch, labels=labels)


def _sum_count(task: Task) -> int:
    return 5 if task.is_binary else 7


def _binned(task: Task, scores: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
    """Each row's bin, and its column of `_Bins.sums`, which is zero where its label is missing."""
    assert batch.labels is not None
    logits, labels = scores.detach().double(), batch.labels.to(scores.device, torch.float64)
    bins = (logits.nan_to_num() * _STEPS_PER_LOGIT + _BINS // 2).clamp_(0, _BINS - 1).long()
    if task.is_binary:
        click_loss = -torch.nn.functional.logsigmoid(logits)
        rest = [logits.sigmoid(), click_loss + (1 - labels) * logits]
    else:
        labels, predicted = ((v - task.mean) / task.std for v in (labels, task.predict(logits)))
        errors = predicted - labels
        rest = [predicted, errors.square(), errors.abs(), labels.square()]
    sums = torch.stack([torch.ones_like(logits), labels, 1 - labels, *rest])
    sums.masked_fill_(labels.isnan(), 0)
    if batch.weights is not None:
        sums[1:] *= batch.weights.to(scores.device)
    return bins, sums


class ScoreHistogram:
    """Collects scored rows on their device, in bins that several devices can add up."""

    def __init__(self, device: torch.device, task: Task = CLICK) -> None:
        self._task = task
        self._classes = zeros((_BINS, 2), torch.float64, device)
        self._totals = torch.zeros(_sum_count(task), dtype=torch.float64, device=device)
        self._extent = torch.full((2,), -_BINS, device=device)
        """The lowest bin in use, negated, and the highest."""

    def add(self, scores: Tensor, batch: Batch) -> None:
        """Counts a labelled batch, given its logits. It does not wait for the device."""
        if len(batch):
            bins, sums = _binned(self._task, scores, batch)
            self._classes.index_add_(0, bins, sums[1:3].T)
            self._totals += sums.sum(1)
            self._extent = self._extent.maximum(torch.stack([-bins.min(), bins.max()]))

    def summary(self, all_reduce: Callable[..., None]) -> tuple[Metrics, Curves]:
        """Of all devices' rows. It uses the histogram up. An undefined metric is None."""
        all_reduce(self._extent, torch.maximum)
        negated_first, last = self._extent.tolist()
        classes = self._classes[-negated_first : max(last + 1, 0)]
        all_reduce(classes)
        all_reduce(self._totals)
        used = (classes[:, 0] + classes[:, 1]).nonzero()[:, 0]
        bins, (clicks, others) = (used - negated_first).cpu(), classes[used].T.cpu().numpy()
        task, totals = self._task, self._totals.cpu().numpy()
        predicted = task.predict((bins.double() + 0.5 - _BINS // 2) / _STEPS_PER_LOGIT).numpy()
        if task.is_binary:
            return _metrics(bins.numpy(), clicks, others, totals), Curves(predicted, clicks, others)
        labels = task.mean * (clicks + others) + task.std * clicks
        return _errors(task, totals), Curves(predicted, labels, clicks + others - labels)


class MetricAccumulator:
    """Collects scored rows, optionally by group. It grows with distinct scores, not rows."""

    def __init__(self, task: Task = CLICK) -> None:
        self._task = task
        self._parts = [_Bins(np.empty(0, np.int64), np.empty((_sum_count(task), 0)))]
        self._unmerged = 0

    def add(self, scores: Tensor, batch: Batch, groups: NDArray[np.integer] | None = None) -> None:
        """Counts a labelled batch, given its logits."""
        bins, sums = (tensor.numpy() for tensor in _binned(self._task, scores.cpu(), batch))
        keys = bins + (0 if groups is None else groups.astype(np.int64) * _BINS)
        self._parts.append(_Bins(keys, sums))
        self._unmerged += len(keys)
        if self._unmerged > max(_MERGE_AFTER_ROWS, len(self._parts[0].keys)):
            self._merged()

    def metrics(self) -> Metrics:
        """The metrics of all rows, where none was given a group. An undefined one is None."""
        return self._merged().metrics(self._task)

    def by_group(self) -> dict[int, Metrics]:
        keys, sums = self._merged()
        groups, starts = np.unique(keys // _BINS, return_index=True)
        stops = [*starts[1:], len(keys)]
        return {
            int(group): _Bins(keys[start:stop], sums[:, start:stop]).metrics(self._task)
            for group, start, stop in zip(groups, starts, stops, strict=False)
        }

    def ranked_groups(self) -> Ranked:
        """What `mean_auc` needs of the groups, found without a pass over each of them."""
        keys, (rows, clicks, others, _, _) = self._merged()
        starts = np.unique(keys // _BINS, return_index=True)[1]
        areas = aucs(clicks, others, starts)
        rows = np.add.reduceat(rows, starts)[has_both := ~np.isnan(areas)]
        return float(areas[has_both] @ rows), float(rows.sum()), len(rows)

    def _merged(self) -> _Bins:
        if len(self._parts) > 1:
            keys, places = np.unique(
                np.concatenate([part.keys for part in self._parts]), return_inverse=True
            )
            sums = [
                np.bincount(
                    places, np.concatenate([part.sums[i] for part in self._parts]), len(keys)
                )
                for i in range(_sum_count(self._task))
            ]
            self._parts, self._unmerged = [_Bins(keys, np.stack(sums).astype(np.float64))], 0
        return self._parts[0]


def _metrics(bins: NDArray[np.int64], clicks: Floats, others: Floats, totals: Floats) -> Metrics:
    rows, clicked, unclicked, predicted, loss = map(float, totals)
    weight = clicked + unclicked
    entropy = None
    if clicked and unclicked:
        entropy = -sum(part * float(np.log(part / weight)) for part in (clicked, unclicked))
    right = float(np.where(bins >= _BINS // 2, clicks, others).sum())
    return {
        "auc": auc(clicks, others),
        "log_loss": loss / weight if weight else None,
        "normalized_entropy": loss / entropy if entropy else None,
        "calibration": predicted / clicked if clicked else None,
        "accuracy": right / weight if weight else None,
        "rows": round(rows),
    }


def _errors(task: Task, totals: Floats) -> Metrics:
    rows, labels, others, *rest = map(float, totals)
    if not (weight := labels + others):
        return dict.fromkeys(["rmse", "mae", "r2", "calibration"]) | {"rows": round(rows)}
    mean, predicted, squared_error, error, square = (part / weight for part in (labels, *rest))
    variance, observed = square - mean**2, task.mean + task.std * mean
    is_zero = abs(observed) < 1e-9 * task.std
    return {
        "rmse": task.std * squared_error**0.5,
        "mae": task.std * error,
        "r2": 1 - squared_error / variance if variance > 1e-9 * square else None,
        "calibration": None if is_zero else (task.mean + task.std * predicted) / observed,
        "rows": round(rows),
    }


def each_label(results: dict[str, Any]) -> dict[str, Metrics]:
    """Several labels' metrics as they are, and those of a lone label under an empty name."""
    return results if any(isinstance(own, dict) for own in results.values()) else {"": results}


def total_loss(results: dict[str, Any]) -> float | None:
    """What training minimizes, from a validation's metrics."""
    parts = [own.get("loss", own.get("log_loss")) for own in each_label(results).values()]
    known = [part for part in parts if part is not None]
    return sum(known) if known else None


def ranked(group: Metrics) -> Ranked:
    area, rows = group["auc"], group["rows"] or 0
    return (0, 0, 0) if area is None else (area * rows, rows, 1)


def mean_auc(parts: Iterable[Ranked]) -> Metrics:
    """The AUC within each user that has both classes, averaged by the users' rows."""
    area, rows, users = np.array(list(parts), np.float64).reshape(-1, 3).sum(0).tolist()
    return {"user_auc": area / rows if users else None, "users": round(users)}
