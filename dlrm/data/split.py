"""Which rows train and which validate. Each row's fate follows from the seed and its number."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from dlrm.config import DataConfig
from dlrm.data.chance import draw
from dlrm.data.parts import Coded, Part
from dlrm.errors import DlrmError


class Sorted(NamedTuple):
    coded: Coded
    numbers: np.ndarray
    """Each row's place in the whole input."""
    train: np.ndarray
    valid: np.ndarray


class Split:
    """Divides the training files' rows."""

    def __init__(self, settings: DataConfig, seed: int, parts: Sequence[Part]) -> None:
        self.settings, self.seed, self.parts = settings, seed, parts
        self.starts = [0, *itertools.accumulate(part.rows for part in parts)]
        self.rows = self.starts[-1]
        if self.rows < (1 if settings.valid else 2):
            raise DlrmError(f"{', '.join(settings.train)} has too few rows to train: {self.rows}")
        held_out = min(max(1, round(self.rows * settings.valid_fraction)), self.rows - 1)
        self.held_out = 0 if settings.valid else held_out
        clock = self._ordered_column() if settings.holdout == "auto" else None
        self.tail = settings.holdout == "tail" or clock is not None
        self._reason = f", since the rows are in order of {clock}" if clock else ""

    def notes(self) -> list[str]:
        which = "the last" if self.tail else "a random"
        note = f"validating on {which} {self.held_out:,} of {self.rows:,} rows{self._reason}"
        return [note] if self.held_out else []

    def blocks(self, part: int) -> Iterator[Sorted]:
        start = self.starts[part]
        for coded in self.parts[part].blocks():
            numbers = start + np.arange(len(coded.labels))
            valid = self._held_out(numbers)
            train = ~valid
            if (rate := self.settings.negative_rate) < 1:
                train &= (coded.labels > 0) | (draw(numbers, self.seed, "negatives") < rate)
            yield Sorted(coded, numbers, train, valid)
            start += len(numbers)

    def _held_out(self, numbers: np.ndarray) -> np.ndarray:
        if self.tail or not self.held_out:
            return numbers >= self.rows - self.held_out
        # One row from each of `held_out` even stretches: an exact count, with nothing to remember.
        stretch = numbers * self.held_out // self.rows
        first, end = (-(-n * self.rows // self.held_out) for n in (stretch, stretch + 1))
        chosen = draw(stretch, self.seed, "holdout") * (end - first)
        return numbers == first + chosen.astype(np.int64)

    def _ordered_column(self) -> str | None:
        for n, name in enumerate(self.settings.timestamps):
            spans = [part.times[n] for part in self.parts]
            times = [time for span in spans for time in span or []]
            if None not in spans and times == sorted(times) and len(set(times)) > 1:
                return name
        return None
