"""Which rows train and which validate. No row does both, in this run or in one behind it."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from dlrm.config import DataConfig
from dlrm.data.encode.history import History, Overlap, Sketch
from dlrm.data.encode.parser import Columns
from dlrm.data.rng import draw
from dlrm.data.store.spill import Log
from dlrm.errors import DlrmError

_MOST_OF_THE_NEW = 0.75


class Fates(NamedTuple):
    """What becomes of a block's rows."""

    numbers: np.ndarray
    """Each row's place in the whole input."""
    train: np.ndarray
    held_out: np.ndarray
    """Learned only once the best checkpoint has been chosen."""
    valid: np.ndarray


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
        self._relearned = Overlap([] if valid else learned, self.sketch)
        self._new = sum(int(self._relearned.is_new(hashes).sum()) for hashes in log.hashes())
        most = round(_MOST_OF_THE_NEW * self._new) if self._relearned else log.rows - 1
        wanted = max(1, round(log.rows * settings.valid_fraction))
        self.held_out = 0 if valid else min(wanted, most)
        spans = zip(settings.timestamps, log.times, strict=True)
        ordered = (name for name, span in spans if span and span[0] < span[-1])
        self._clock = next(ordered, None) if settings.holdout == "auto" else None
        self.tail = settings.holdout == "tail" or self._clock is not None
        self._by_content = not valid and not self.tail and self.sketch.repeats_itself()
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
                yield columns, Fates(np.arange(len(none)), none, none, self._leaked.is_new(hashes))

    def notes(self, valid_rows: int) -> list[str]:
        if self._valid:
            total = self._valid.rows
            note = f"validating on the {valid_rows:,} of {total:,} rows that were never trained on"
            return [note] if self._leaked else []
        if not valid_rows:
            return [
                "warning: nothing is validated, since the model has learned all these rows before"
            ]
        which = "the last" if self.tail else "a random"
        reasons = [
            self._clock and f", since the rows are in order of {self._clock}",
            self._relearned and ", among those that no earlier run has learned",
            self._by_content and ". Some rows come twice, and stay together",
            self._leaked and ", less those that repeat earlier ones",
        ]
        reason = "".join(text for text in reasons if isinstance(text, str))
        return [f"validating on {which} {valid_rows:,} of {self.log.rows:,} rows{reason}"]

    def _fates(self) -> Iterator[tuple[np.ndarray, Fates]]:
        start = new_before = 0
        for hashes in self.log.hashes():
            is_new = self._relearned.is_new(hashes)
            held = is_new & self._is_held_out(new_before + is_new.cumsum() - 1, hashes)
            numbers = start + np.arange(len(hashes))
            yield hashes, Fates(numbers, ~held, held, held & self._leaked.is_new(hashes))
            start, new_before = start + len(hashes), new_before + int(is_new.sum())

    def _is_held_out(self, places: np.ndarray, hashes: np.ndarray) -> np.ndarray:
        """`places` count the rows that may be held out."""
        rows, count = self._new, self.held_out
        if self.tail or not count:
            return places >= rows - count
        if self._by_content:
            return draw(hashes, self.seed, "holdout") < count / rows
        # One row from each of `count` even stretches: an exact count, with nothing to remember.
        stretch = places * count // rows
        first, end = (-(-n * rows // count) for n in (stretch, stretch + 1))
        chosen = draw(stretch, self.seed, "holdout") * (end - first)
        return places == first + chosen.astype(np.int64)
