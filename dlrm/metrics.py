"""AUC, log loss and the other metrics, over any number of rows in bounded memory."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from dlrm.batch import Batch

Metrics = dict[str, float | int | None]
Floats = NDArray[np.float64]

# Logits are ranked on a grid: within ±32, in steps of 1/65,536.
_STEPS_PER_LOGIT = 1 << 16
_BINS = 64 * _STEPS_PER_LOGIT
_MERGE_AFTER_ROWS = 1 << 20


class _Bins(NamedTuple):
    """Sums over the rows that share a key, which is `group * _BINS + logit bin`."""

    keys: NDArray[np.int64]
    sums: Floats
    """[5, keys]: rows, and the weighted clicks, other rows, probability and log loss."""


class Curves(NamedTuple):
    """The weight of clicks and of other rows by score, lowest score first."""

    probabilities: Floats
    clicks: Floats
    others: Floats


class MetricAccumulator:
    """Collects scored rows, optionally by group. It grows with distinct scores, not rows."""

    def __init__(self) -> None:
        self._parts = [_Bins(np.empty(0, np.int64), np.empty((5, 0)))]
        self._unmerged = 0

    def add(self, scores: Tensor, batch: Batch, groups: NDArray[np.integer] | None = None) -> None:
        """Counts a labelled batch, given its logits."""
        assert batch.labels is not None
        logits, labels = scores.cpu().double().numpy(), batch.labels.cpu().numpy()
        bins = np.floor(np.nan_to_num(logits) * _STEPS_PER_LOGIT + _BINS // 2).clip(0, _BINS - 1)
        keys = bins.astype(np.int64) + (0 if groups is None else groups.astype(np.int64) * _BINS)
        with np.errstate(invalid="ignore"):
            click_loss = np.logaddexp(0, -logits)
            losses = click_loss + (1 - labels) * logits
        sums = np.stack([np.ones_like(logits), labels, 1 - labels, np.exp(-click_loss), losses])
        if batch.weights is not None:
            sums[1:] *= batch.weights.cpu().numpy()
        self._parts.append(_Bins(keys, sums))
        self._unmerged += len(keys)
        if self._unmerged > max(_MERGE_AFTER_ROWS, len(self._parts[0].keys)):
            self._merged()

    @classmethod
    def combined(cls, accumulators: Iterable["MetricAccumulator"]) -> "MetricAccumulator":
        total = cls()
        total._parts += [part for accumulator in accumulators for part in accumulator._parts]
        return total

    def metrics(self) -> Metrics:
        """The metrics of all rows, where none was given a group. An undefined one is None."""
        return _metrics(self._merged())

    def by_group(self) -> dict[int, Metrics]:
        keys, sums = self._merged()
        groups, starts = np.unique(keys // _BINS, return_index=True)
        stops = [*starts[1:], len(keys)]
        return {
            int(group): _metrics(_Bins(keys[start:stop], sums[:, start:stop]))
            for group, start, stop in zip(groups, starts, stops, strict=False)
        }

    def curves(self) -> Curves:
        _, (_, clicks, others, probability, _) = self._merged()
        seen = clicks + others > 0
        return Curves(probability[seen] / (clicks + others)[seen], clicks[seen], others[seen])

    def _merged(self) -> _Bins:
        if len(self._parts) > 1:
            keys, places = np.unique(
                np.concatenate([part.keys for part in self._parts]), return_inverse=True
            )
            sums = [
                np.bincount(
                    places, np.concatenate([part.sums[i] for part in self._parts]), len(keys)
                )
                for i in range(5)
            ]
            self._parts, self._unmerged = [_Bins(keys, np.stack(sums).astype(np.float64))], 0
        return self._parts[0]


def _metrics(bins: _Bins) -> Metrics:
    _, clicks, others, _, _ = bins.sums
    rows, clicked, unclicked, predicted, loss = map(float, bins.sums.sum(1))
    weight = clicked + unclicked
    auc = entropy = None
    if clicked and unclicked:
        auc = float((clicks * (others.cumsum() - others / 2)).sum()) / (clicked * unclicked)
        entropy = -sum(part * float(np.log(part / weight)) for part in (clicked, unclicked))
    right = float(np.where(bins.keys % _BINS >= _BINS // 2, clicks, others).sum())
    return {
        "auc": auc,
        "log_loss": loss / weight if weight else None,
        "normalized_entropy": loss / entropy if entropy else None,
        "calibration": predicted / clicked if clicked else None,
        "accuracy": right / weight if weight else None,
        "rows": round(rows),
    }


def mean_auc(groups: Iterable[Metrics]) -> Metrics:
    """The AUC within each user that has both classes, averaged by the users' rows."""
    ranked = [(group["auc"], group["rows"]) for group in groups if group["auc"] is not None]
    aucs, rows = np.array(ranked, np.float64).reshape(-1, 2).T
    return {"user_auc": float(aucs @ rows / rows.sum()) if ranked else None, "users": len(ranked)}
