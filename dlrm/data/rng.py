"""Random draws that follow from a key, such as (seed, purpose), and never from a running state."""

import hashlib

import numpy as np


def draw(numbers: np.ndarray, *key: int | str) -> np.ndarray:
    """A value in [0, 1) for each of the numbers."""
    from dlrm.kernels import ids

    return ids.draw(_stream(key), numbers)


def shuffled(values: np.ndarray, *key: int | str) -> np.ndarray:
    """`values`, shuffled in place."""
    from dlrm.kernels import ids

    ids.shuffle(_stream(key), values)
    return values


def _stream(key: tuple[int | str, ...]) -> int:
    return int.from_bytes(hashlib.sha256(" ".join(map(str, key)).encode()).digest()[:7])
