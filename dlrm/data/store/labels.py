"""Fits a task to each label, and refuses labels that there is nothing to learn from."""

import numpy as np

from dlrm.config import DataConfig
from dlrm.errors import DlrmError
from dlrm.tasks import Task

_HEADROOM = 10
"""An amount's predictions stay below this many times its largest value."""
_LEAST_VARIATION = 0.5
"""An amount's standard deviation over its mean. Values nearer together are better as reals."""


class LabelSummary:
    """One label's mean and variance in the training rows, and its range in all that are learned."""

    def __init__(self, name: str, settings: DataConfig) -> None:
        self._name, self._settings = name, settings
        self._rows, self._mean, self._squares = 0, 0.0, 0.0
        self._low, self._high = np.inf, -np.inf

    def add(self, train: np.ndarray, held_out: np.ndarray) -> None:
        for values in train, held_out:
            self._low = float(np.fmin.reduce(values, initial=self._low))
            self._high = float(np.fmax.reduce(values, initial=self._high))
        if len(values := train[~np.isnan(train)].astype(np.float64)):
            step, rows = values.mean() - self._mean, self._rows + len(values)
            self._squares += len(values) * (values.var() + step**2 * self._rows / rows)
            self._mean, self._rows = self._mean + step * len(values) / rows, rows

    def task(self, base: Task | None) -> Task:
        """A run that starts from a `base` keeps its units."""
        name, settings = self._name, self._settings
        if not self._rows:
            raise DlrmError(f"the label {name!r} is missing in every training row")
        # Rounded, so that the same rows in other blocks give the same task.
        mean, std = (
            float(np.float32(v)) for v in (self._mean, (self._squares / self._rows) ** 0.5)
        )
        if name in settings.binary_labels:
            if not std:
                raise DlrmError(self._lacking_class())
            return base or Task(name, "binary", mean, std)
        if not std:
            raise DlrmError(
                f"there is nothing to learn: {name!r} is {mean:g} in every training row"
            )
        if base:
            is_too_high = (self._high if base.kind == "rate" else mean) > base.ceiling
            if base.kind != "real" and (self._low < 0 or is_too_high):
                raise DlrmError(
                    f"{name!r} goes from {self._low:g} to {self._high:g}, but the run in "
                    f"training.init_from predicts from 0 to {base.ceiling:g}: train a new model"
                )
            return base
        if self._low >= 0 and self._high <= 1:
            return Task(name, "rate", mean, std)
        if self._low >= 0 and std >= _LEAST_VARIATION * mean:
            return Task(name, "amount", mean, std, _HEADROOM * self._high)
        return Task(name, "real", mean, std)

    def _lacking_class(self) -> str:
        settings, clicked = self._settings, self._mean > 0
        if not clicked and settings.positive is not None:
            return (
                f"no training row's label is {settings.positive!r} in {self._name!r}: "
                "check data.positive"
            )
        lacking = "negatives" if clicked else "positives"
        sampled = ", or raise data.negative_rate" * (settings.negative_rate < 1)
        return (
            f"there are no {lacking} to learn from: {self._name!r} is {int(clicked)} "
            f"in every training row. Add rows of the other class{sampled}"
        )
