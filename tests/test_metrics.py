import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from dlrm.batch import Batch
from dlrm.metrics import MetricAccumulator, ScoreHistogram, mean_auc
from tests.parallel.threads import on_threads


def accumulated(logits, labels, weights=None, groups=None, into=None):
    accumulator, empty = into or MetricAccumulator(), torch.empty(len(labels), 0)
    weights = None if weights is None else torch.tensor(weights).float()
    batch = Batch(empty, empty, None, torch.tensor(labels).float(), weights)
    accumulator.add(torch.tensor(logits), batch, *[] if groups is None else [groups])
    return accumulator


@given(st.integers(0, 1000), st.integers(2, 200), st.integers(0, 3))
def test_metrics_follow_their_definitions_however_the_rows_are_split(seed, rows, decimals):
    random = np.random.default_rng(seed)
    logits, weights = random.normal(0, 2, rows).round(decimals), random.integers(1, 4, rows)
    labels = np.r_[0, 1, random.integers(0, 2, rows - 2)]
    parts = np.array_split(np.arange(rows), 3)

    def summary(world):
        mine, histogram = parts[world.rank], ScoreHistogram(world.device)
        accumulated(logits[mine], labels[mine], weights[mine], into=histogram)
        return histogram.summary(world.all_reduce)[0]

    metrics, *others = on_threads(3, summary)
    assert others == [metrics] * 2
    assert accumulated(logits, labels, weights).metrics() == pytest.approx(metrics, rel=1e-12)

    logits, labels = logits.repeat(weights), labels.repeat(weights)
    p, rate = 1 / (1 + np.exp(-logits)), labels.mean()
    loss = -np.log(np.where(labels, p, 1 - p)).mean()
    wins = np.sign(logits[labels == 1, None] - logits[labels == 0])
    assert metrics == pytest.approx(
        {
            "auc": (wins.mean() + 1) / 2,
            "log_loss": loss,
            "normalized_entropy": loss / -(rate * np.log(rate) + (1 - rate) * np.log(1 - rate)),
            "calibration": p.mean() / rate,
            "accuracy": ((p >= 0.5) == labels).mean(),
            "rows": rows,
        }
    )


def test_auc_is_undefined_with_one_class():
    metrics = accumulated([0.1, 500.0], [0, 0]).metrics()
    assert metrics["auc"] is None and metrics["log_loss"] == pytest.approx(250.372, abs=1e-3)


def test_user_auc_leaves_out_users_with_one_class():
    users = np.array([0, 0, 1, 1, 1, 2])
    accumulator = accumulated([0.0, 1, 5, 4, 3, 9], [0, 1, 0, 1, 1, 1], groups=users)
    assert mean_auc([accumulator.ranked_groups()]) == {
        "user_auc": pytest.approx(2 / 5),
        "users": 2,
    }
