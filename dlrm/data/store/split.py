"""Which rows train and which validate. No row does both, in this run or in one behind it."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from dlrm.config import DataConfig
from dlrm.data.encode.columns import Columns
from dlrm.data.encode.history import History, Overlap, Sketch, has_copies
from dlrm.data.rng import draw
from dlrm.data.store.spill import Log
from dlrm.errors import DlrmError

FOLDS = 5
_MOST_OF_THE_NEW = 0.75
_TIMES_SEEN, _IN_ORDER = 100_000, 0.95


class Fates(NamedTuple):
    """What becomes of a block's rows."""

    numbers: np.ndarray
    """Each row's place in the training files, or -1."""
    train: np.ndarray
    held_out: np.ndarray
    """Learned only once the best checkpoint has been chosen."""
    valid: np.ndarray
    folds: np.ndarray
    """Training rows are divided again as validation rows were from them. Others have `FOLDS`."""
    is_new: np.ndarray
    """No earlier run has learned it."""


class Split:
    """Without a `history`, as in format 1, rows are known by their places alone."""

    def __init__(
        self, settings: DataConfig, seed: int, log: Log, valid: Log | None, history: History | None
    ) -> None:
        self.settings, self.seed, self.log, self._valid = settings, seed, log, valid
        if log.rows < (1 if valid else 2):
            raise DlrmError(f"{', '.join(settings.train)} has too few rows to train: {log.rows}")
        learned = [history.latest, history.earlier] if history else []
        self.sketch = Sketch.of(log.hashes() if history else [])
        self._relearned = Overlap(learned, self.sketch)
        self.relearns = bool(self._relearned)
        self._new = sum(int(self._relearned.is_new(hashes).sum()) for hashes in log.hashes())
        most = round(_MOST_OF_THE_NEW * self._new) if self._relearned else log.rows - 1
        wanted = max(1, round(log.rows * settings.valid_fraction))
        self.held_out = 0 if valid else min(wanted, most)
        self.how, self._reason = self._choose(strictly=history is None)
        self.is_by_time = self.how in ("tail", "time")
        self._leaked = Overlap([], Sketch())
        if history and valid:
            self._leaked = Overlap([self.sketch, *learned], Sketch.of(valid.hashes()))
            if not any(self._leaked.is_new(hashes).any() for hashes in valid.hashes()):
                raise DlrmError(
                    f"the rows of {', '.join(settings.valid)} are also trained on, by this run or "
                    "by one behind --init-from: validate on other rows, or leave --valid out"
                )
        elif history and settings.holdout == "tail":
            before, after = (
                Sketch.of(hashes[fates.valid == side] for hashes, fates in self._fates())
                for side in (False, True)
            )
            self._leaked = Overlap([before], after)

    def blocks(self, with_valid_files: bool = False) -> Iterator[tuple[Columns, Fates]]:
        for columns, (_, fates) in zip(self.log.blocks(), self._fates(), strict=True):
            if (rate := self.settings.negative_rate) < 1:
                kept = (columns.labels != 0) | (draw(fates.numbers, self.seed, "negatives") < rate)
                fates = fates._replace(train=fates.train & kept, held_out=fates.held_out & kept)
            yield columns, fates
        if self._valid and with_valid_files:
            for columns, hashes in zip(self._valid.blocks(), self._valid.hashes(), strict=True):
                none = np.zeros(len(hashes), bool)
                numbers, folds = (np.full(len(none), n) for n in (-1, FOLDS))
                is_new = self._leaked.is_new(hashes)
                yield columns, Fates(numbers, none, none, is_new, folds, is_new)

    def notes(self, valid_rows: int) -> list[str]:
        if self._valid:
            total = self._valid.rows
            note = f"validating on the {valid_rows:,} of {total:,} rows that were never trained on"
            return [note] if self._leaked else []
        if not valid_rows and not self._relearned:
            raise DlrmError(f"data.holdout={self.settings.holdout} left no row to validate on")
        if not valid_rows:
            return [
                "warning: nothing is validated, since the model has learned all these rows before"
            ]
        which = {"tail": "the last", "time": "the latest", "user": "some users'"}.get(self.how)
        reasons = [
            self._reason,
            self._relearned and ", among those that no earlier run has learned",
            self._leaked and ", less those that repeat earlier ones",
        ]
        reason = "".join(text for text in reasons if isinstance(text, str))
        return [
            f"validating on {which or 'a random'} {valid_rows:,} of {self.log.rows:,} rows{reason}"
        ]

    def _choose(self, strictly: bool) -> tuple[str, str]:
        """How rows are held out, and why. Format 1 went by time only if `strictly` in order."""
        settings, how = self.settings, self.settings.holdout
        if how == "time" and not settings.timestamps:
            raise DlrmError("data.holdout=time needs a timestamp column: name one in --timestamps")
        for name, span in zip(settings.timestamps, self.log.times, strict=True):
            if how == "auto" and span and span[0] < span[-1]:
                return "tail", f", since the rows are in order of {name}"
        if how == "time" or (how == "auto" and settings.timestamps and not strictly):
            for n, sample in enumerate(self._sample_times()):
                name, times = settings.timestamps[n], sample[~np.isnan(sample)]
                order = _orderliness(times)
                if how == "auto" and order > _IN_ORDER:
                    return "tail", f", since the rows are nearly in order of {name}"
                if how == "time" or order < -_IN_ORDER:
                    self._clock = n
                    self._since = _start_of_latest(name, times, settings.valid_fraction)
                    shares = np.arange(1, FOLDS) / FOLDS
                    self._fold_starts = np.quantile(times[times < self._since], shares)
                    return "time", f", by {name}"
        is_random = how in ("auto", "random") and not strictly
        if is_random and has_copies(*self.log.labelled_hashes(self.sketch.limit)):
            return "content", ". Some rows come twice, and stay together"
        return "random" if how == "auto" else how, ""

    def _sample_times(self) -> np.ndarray:
        stride, start, samples = self.log.rows // _TIMES_SEEN + 1, 0, []
        for columns in self.log.blocks():
            samples.append(columns.seconds[:, -start % stride :: stride].copy())
            start += columns.ids.shape[1]
        return np.hstack(samples)

    def _fates(self) -> Iterator[tuple[np.ndarray, Fates]]:
        start = new_before = 0
        keys = self.log.hashes()
        if self.how in ("time", "user"):
            keys = (
                c.users if self.how == "user" else c.seconds[self._clock] for c in self.log.blocks()
            )
        for hashes, own in zip(self.log.hashes(), keys, strict=True):
            is_new = self._relearned.is_new(hashes)
            held = is_new & self._is_held_out(new_before + is_new.cumsum() - 1, own)
            numbers = start + np.arange(len(hashes))
            folds = np.where(held, FOLDS, self._folds(numbers, own))
            valid = held & self._leaked.is_new(hashes)
            yield hashes, Fates(numbers, ~held, held, valid, folds, is_new)
            start, new_before = start + len(hashes), new_before + int(is_new.sum())

    def _folds(self, numbers: np.ndarray, keys: np.ndarray) -> np.ndarray:
        if self.how == "tail":
            return np.minimum(numbers * FOLDS // (self.log.rows - self.held_out), FOLDS - 1)
        if self.how == "time":
            return np.searchsorted(self._fold_starts, keys, "right")
        drawn = draw(numbers if self.how == "random" else keys, self.seed, "folds")
        return (drawn * FOLDS).astype(np.int64)

    def _is_held_out(self, places: np.ndarray, keys: np.ndarray) -> np.ndarray:
        """`places` count the rows that may be held out. `keys` are times, users or row hashes."""
        rows, count = self._new, self.held_out
        if self.how == "tail" or not count:
            return places >= rows - count
        if self.how == "time":
            return keys >= self._since
        if self.how != "random":
            return draw(keys, self.seed, "holdout") < count / rows
        # One row from each of `count` even stretches: an exact count, with nothing to remember.
        stretch = places * count // rows
        first, end = (-(-n * rows // count) for n in (stretch, stretch + 1))
        chosen = draw(stretch, self.seed, "holdout") * (end - first)
        return places == first + chosen.astype(np.int64)


def _orderliness(times: np.ndarray) -> float:
    """The correlation of the times' ranks with their places: 1 in order, and -1 in reverse."""
    ascending = np.sort(times)
    ranks = np.searchsorted(ascending, times) + np.searchsorted(ascending, times, "right")
    varies = len(times) > 2 and ascending[0] < ascending[-1]
    return np.corrcoef(ranks, np.arange(len(times)))[0, 1] if varies else 0.0


def _start_of_latest(name: str, times: np.ndarray, share: float) -> float:
    """Rows of one time stay together, and the earliest ones always train."""
    later = times[times > times.min(initial=np.inf)]
    if not len(later):
        raise DlrmError(f"no rows can be held out by time: {name} has no two different values")
    return max(np.quantile(times, 1 - share, method="higher"), later.min())
