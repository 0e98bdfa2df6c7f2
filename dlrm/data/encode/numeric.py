"""Turns numbers into dense values and quantile buckets."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dlrm.config.data import Transform

_LARGEST = float(np.finfo(np.float32).max)
_USUAL_WEIGHT, _VECTOR_NORM = 0.9, 4
_LIMITS: dict[Transform, float] = {"log": 10.0, "standard": 10.0, "criteo": 100.0, "none": 1e6}


class Scale(NamedTuple):
    """What was fitted for one column."""

    name: str
    transform: Transform
    center: float = 0.0
    spread: float = 1.0
    edges: list[float] | None = None
    """Where its buckets meet, if it has a table of them."""
    whole: bool = False
    """Whether it held only whole numbers."""
    limit: float = 10.0
    """Dense values are clipped to this size."""


def fit_scale(
    name: str, values: np.ndarray, transform: Transform, buckets: int, *, is_time: bool
) -> Scale:
    values = values[np.isfinite(values)].astype(np.float64)
    edges = _bucket_edges(values, buckets) if buckets else None
    whole = bool((values == np.floor(values)).all())
    scale = Scale(name, transform, edges=edges, whole=whole, limit=_LIMITS[transform])
    if transform in ("criteo", "none") or not len(values):
        return scale
    squeezed = np.copysign(np.log(1 + np.abs(values)), values) if transform == "log" else values
    spread = squeezed.std() if squeezed.min() < squeezed.max() else 1.0
    if is_time:  # All later rows lie past the training period, and no trend holds for ever.
        reach = float(np.abs(squeezed - squeezed.mean()).max() / spread)
        scale = scale._replace(limit=min(round(reach, 3), scale.limit))
    # Rounded, so that hosts whose logarithms differ in the last bit fit the same encoder.
    return scale._replace(center=float(f"{squeezed.mean():.12g}"), spread=float(f"{spread:.9g}"))


def fit_vector_scale(name: str, values: np.ndarray, transform: Transform, length: int) -> Scale:
    """For one of a vector's values. A long vector is shrunk, or it would drown all other inputs."""
    scale = fit_scale(name, values, transform, 0, is_time=False)._replace(whole=False)
    if transform in ("criteo", "none") or (factor := length**0.5 / _VECTOR_NORM) <= 1:
        return scale
    return scale._replace(spread=scale.spread * factor, limit=scale.limit / factor)


def fit_weight_scale(name: str, weights: np.ndarray, transform: Transform) -> Scale:
    """For a list's weights, which keep their zero. A few huge ones must not shrink all others."""
    scale = Scale(name, transform, limit=_LIMITS[transform])
    sizes = np.abs(weights[weights != 0]).astype(np.float64)
    if transform in ("criteo", "none") or not len(sizes):
        return scale
    usual = np.quantile(sizes, _USUAL_WEIGHT, method="higher")
    return scale._replace(spread=float(f"{np.log1p(usual) if transform == 'log' else usual:.9g}"))


class Scales:
    """Several columns' scales, applied to [columns, rows] at once."""

    def __init__(self, scales: Sequence[Scale]) -> None:
        self.bucketed = [scale for scale in scales if scale.edges is not None]
        self._has_edges = np.array([scale.edges is not None for scale in scales], bool)
        self._settings = np.array([_kernel_settings(scale) for scale in scales]).reshape(-1, 5)
        edges = [scale.edges or [] for scale in self.bucketed]
        self._edges = np.full((len(edges), 1 << max(map(len, [[], *edges])).bit_length()), np.nan)
        for padded, column in zip(self._edges, edges, strict=True):
            padded[: len(column)] = column

    def dense(self, values: np.ndarray) -> np.ndarray:
        from dlrm.kernels import ids

        return ids.scale_numbers(values, self._settings)

    def buckets(self, values: np.ndarray) -> np.ndarray:
        from dlrm.kernels import ids

        return ids.bucket_rows(values[self._has_edges], self._edges)


def _kernel_settings(scale: Scale) -> list[float]:
    floor = 0.0 if scale.transform == "criteo" else -_LARGEST
    logged = scale.transform in ("log", "criteo")
    return [floor, logged, scale.center, scale.spread, scale.limit]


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
