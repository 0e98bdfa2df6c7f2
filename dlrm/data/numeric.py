"""Turns numbers into dense values and quantile buckets."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dlrm.config.data import Transform

_LARGEST = float(np.finfo(np.float32).max)
_LIMITS: dict[Transform, float] = {"log": 10.0, "standard": 10.0, "criteo": 100.0, "none": 1e6}


class Scale(NamedTuple):
    """What was fitted for one column."""

    name: str
    transform: Transform
    center: float = 0.0
    spread: float = 1.0
    edges: list[float] | None = None
    """Where its buckets meet, if it has a table of them."""


def fit_scale(name: str, values: np.ndarray, transform: Transform, buckets: int) -> Scale:
    values = values[np.isfinite(values)].astype(np.float64)
    edges = _bucket_edges(values, buckets) if buckets else None
    if transform in ("criteo", "none") or not len(values):
        return Scale(name, transform, edges=edges)
    squeezed = _signed_log(values) if transform == "log" else values
    spread = squeezed.std() if squeezed.min() < squeezed.max() else 1.0
    # Rounded, so that hosts whose logarithms differ in the last bit fit the same encoder.
    return Scale(name, transform, float(f"{squeezed.mean():.12g}"), float(f"{spread:.9g}"), edges)


class Scales:
    """Several columns' scales, applied to [columns, rows] at once."""

    def __init__(self, scales: Sequence[Scale]) -> None:
        self.scales = list(scales)
        self.bucketed = [scale for scale in scales if scale.edges is not None]
        self._has_edges = np.array([scale.edges is not None for scale in scales], bool)
        self._logged = np.array([scale.transform in ("log", "criteo") for scale in scales], bool)
        settings = [
            [0 if s.transform == "criteo" else -_LARGEST, s.center, s.spread, _LIMITS[s.transform]]
            for s in scales
        ]
        self._lowest, self._center, self._spread, self._limit = np.reshape(
            settings, (-1, 4, 1)
        ).swapaxes(0, 1)
        edges = [scale.edges or [] for scale in self.bucketed]
        self._edges = np.full((len(edges), 1 << max(map(len, [[], *edges])).bit_length()), np.nan)
        for padded, column in zip(self._edges, edges, strict=True):
            padded[: len(column)] = column

    def dense(self, values: np.ndarray) -> np.ndarray:
        """A missing value is 0, and no value is infinite."""
        values = np.minimum(np.maximum(values, self._lowest), _LARGEST)
        missing = np.isnan(values)
        values[missing] = 0
        values[self._logged] = _signed_log(values[self._logged])
        values -= self._center
        values /= self._spread
        values[missing] = 0
        return np.minimum(np.maximum(values, -self._limit, out=values), self._limit, out=values)

    def buckets(self, values: np.ndarray) -> np.ndarray:
        from dlrm.kernels import ids

        return ids.bucket_rows(values[self._has_edges], self._edges)


def _signed_log(values: np.ndarray) -> np.ndarray:
    return np.copysign(np.log1p(np.abs(values)), values)


def _bucket_edges(values: np.ndarray, buckets: int) -> list[float]:
    """Equally full buckets, except that a common value such as 0 takes one and not many."""
    distinct, counts = np.unique(values, return_counts=True)
    starts = np.ones(len(distinct), bool)
    if len(distinct) > buckets:
        share = len(values) / buckets
        for _ in range(20):
            share = np.minimum(counts, share).sum() / buckets
        weights = np.minimum(counts / share, 1)
        bucket = np.floor(np.cumsum(weights) - weights / 2)
        common = weights == 1
        starts[1:] = (bucket[1:] != bucket[:-1]) | common[1:] | common[:-1]
    return ((distinct[:-1] + distinct[1:]) / 2)[starts[1:]].tolist()
