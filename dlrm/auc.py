"""The area under the ROC curve. It needs no torch, so that preparing data can use it too."""

import math

import numpy as np


def auc(clicks: np.ndarray, others: np.ndarray) -> float | None:
    """From each class's weight in bins of rising score. None where a class is absent."""
    area = float(aucs(clicks, others, np.zeros(1, int))[0]) if len(clicks) else math.nan
    return None if math.isnan(area) else area


def aucs(clicks: np.ndarray, others: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """Of several groups, whose bins lie end to end from `starts`. NaN where a class is absent."""
    below = others.cumsum(dtype=np.float64) - others
    below -= below[starts].repeat(np.diff(starts, append=len(others)))
    wins, clicked, unclicked = (
        np.add.reduceat(values, starts, dtype=np.float64)
        for values in (clicks * (below + others / 2), clicks, others)
    )
    pairs = clicked * unclicked
    return wins / np.where(pairs > 0, pairs, np.nan)
