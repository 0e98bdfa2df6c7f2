"""Fits an encoder to the training rows, and to no others."""

import unicodedata
from collections import Counter
from collections.abc import Mapping

import numpy as np
import pyarrow as pa

from dlrm.config import DataConfig
from dlrm.data.chance import draw
from dlrm.data.encoder import Encoder
from dlrm.data.numeric import Scale, fit_scale
from dlrm.data.parsing import id_tables
from dlrm.data.roles import ALL_DIFFERENT, FEWEST_DISTINCT, Roles
from dlrm.data.split import Split
from dlrm.data.vocabulary import RESERVED_ROWS, Dictionary, Entries, IdTable, Vocabularies
from dlrm.errors import DlrmError

_SAMPLE_ROWS, _SAMPLE_CELLS = 200_000, 16_000_000
_KEYWORDS = 256


def fit_encoder(
    roles: Roles, hashed: Mapping[str, int], split: Split, base: Encoder | None
) -> tuple[Encoder, list[str]]:
    """The encoder, and notes on the columns that turned out to be of no use."""
    settings = roles.settings
    census = _Census(settings, hashed, split)
    if not census.clicks and settings.positive is not None:
        raise DlrmError(f"no training row's label is {settings.positive!r}: check data.positive")
    if not census.rows:
        raise DlrmError("no training row is left: raise data.negative_rate")
    tables, vocabularies, row_ids, remarks = [], [], [], []
    for n, (name, column) in enumerate(id_tables(settings).items()):
        per_bag = round(census.ids[name] / census.rows, 3)
        if name in hashed:
            tables.append(IdTable(name, hashed[name], True, per_bag))
            continue
        seen, counts = census.counts.pop(name).totals()
        guessed = name in roles.guessed and name in settings.categorical
        if guessed and counts.sum() == np.count_nonzero(counts) >= max(
            FEWEST_DISTINCT * 0.9, census.rows / 2
        ):
            row_ids.append(name)
            continue
        remarks += _near_twins(name, seen)
        known = base.vocabularies.entries(n) if base else Entries.none()
        vocabularies.append(_choose(seen, counts, known, settings.for_column(column)))
        tables.append(IdTable(name, len(vocabularies[-1].keys) + RESERVED_ROWS, False, per_bag))
    kept = [name for name in settings.categorical if name not in row_ids]
    settings = settings.model_copy(
        update={"train": [], "valid": [], "categorical": kept, "ignore": settings.ignore + row_ids}
    )
    notes = [f"{name} {ALL_DIFFERENT}" for name in row_ids] + remarks
    if not settings.features():
        reasons = "".join(f"; {note}" for note in roles.notes + notes)
        raise DlrmError(f"there is no column to learn from, beside the label{reasons}")
    if census.clicks in (0, census.rows):
        notes.append(f"warning: every training row has the label {int(census.clicks > 0)}")
    notes += [
        f"warning: {name} has a value only where the label is 1, so it may give the label away. "
        "If it is not known before the click, put it in data.ignore"
        for name in census.leaks()
    ]
    scales = base.scales if base else census.scales()
    encoder = Encoder(settings, scales, Vocabularies.build(tables, vocabularies))
    names = Counter([*(table.name for table in encoder.tables), *set(kept) & _days(settings)])
    if twice := [name for name, count in names.items() if count > 1]:
        raise DlrmError(f"the column {twice[0]!r} has the name of a derived table: rename it")
    return encoder, notes


def _days(settings: DataConfig) -> set[str]:
    return {f"{name}:day" for name in settings.timestamps}


def _near_twins(name: str, seen: Entries) -> list[str]:
    """In a column of a few keywords, `Drama` beside `drama.` is likely a slip of the hand."""
    first: dict[str, str] = {}
    for word in sorted(seen.text.to_pylist()) if len(seen.keys) <= _KEYWORDS else []:
        plain = unicodedata.normalize("NFKC", word).casefold().removesuffix(".")
        if first.setdefault(plain, word) != word:
            return [f"{name} holds both {first[plain]!r} and {word!r}, which are different ids"]
    return []


def _choose(seen: Entries, counts: np.ndarray, known: Entries, settings: DataConfig) -> Entries:
    """The known ids, then new ones from the most frequent down. Ties go to the lower key."""
    frequent = np.flatnonzero(counts >= settings.min_count)
    if len(known.keys):
        frequent = frequent[~np.isin(seen.keys[frequent], known.keys, assume_unique=True)]
    ranked = frequent[np.lexsort((seen.keys[frequent], -counts[frequent]))]
    room = None if settings.max_ids is None else max(settings.max_ids - len(known.keys), 0)
    new = seen.take(ranked[:room])
    return Entries(np.concatenate([known.keys, new.keys]), pa.concat_arrays([known.text, new.text]))


class _Counts:
    """How often each of a table's ids was seen, over several parts."""

    def __init__(self) -> None:
        self._first, self._counts = Entries.none(), np.zeros(0, np.int64)
        self._merged: Dictionary | None = None

    def add(self, entries: Entries, counts: np.ndarray) -> None:
        if not len(self._counts):  # A lone part's dictionary serves as it is.
            self._first, self._counts = entries, counts
            return
        if self._merged is None:
            self._merged = Dictionary()
            self._merged.add(*self._first)
            self._first = Entries.none()
        positions = self._merged.add(*entries)
        if (needed := positions.max(initial=0) + 1) > len(self._counts):
            self._counts = np.pad(self._counts, (0, 2 * needed - len(self._counts)))
        self._counts[positions] += counts

    def totals(self) -> tuple[Entries, np.ndarray]:
        entries = self._merged.entries() if self._merged else self._first
        return entries, np.where(entries.keys == 0, 0, self._counts[: len(entries.keys)])


class _Census:
    """One pass over the training rows: exact counts of ids, and a sample of the numbers."""

    def __init__(self, settings: DataConfig, hashed: Mapping[str, int], split: Split) -> None:
        self.settings = settings
        self.rows = self.clicks = 0
        self.ids: Counter[str] = Counter()
        self.counts = {name: _Counts() for name in id_tables(settings) if name not in hashed}
        width = max(len(settings.numeric) + len(settings.timestamps), 1)
        self._rate = min(_SAMPLE_ROWS, _SAMPLE_CELLS // width) / split.rows
        self._sample: list[np.ndarray] = []
        self._clicked: list[np.ndarray] = []
        for part in range(len(split.parts)):
            self._count(split, part)

    def _count(self, split: Split, index: int) -> None:
        from dlrm.kernels import ids

        part = split.parts[index]
        counts = [np.zeros(size, np.int64) for size in part.sizes]
        for coded, numbers, train, _ in split.blocks(index):
            self.rows += int(train.sum())
            self.clicks += int(np.count_nonzero(coded.labels[train]))
            sampled = np.flatnonzero(train & (draw(numbers, "statistics") < self._rate))
            self._sample.append(np.vstack([coded.numbers[:, sampled], coded.seconds[:, sampled]]))
            self._clicked.append(coded.labels[sampled] > 0)
            for n, (lengths, codes) in enumerate(coded.by_table()):
                chosen = train if lengths is None else np.repeat(train, lengths)
                self.ids[part.tables[n]] += int(np.count_nonzero(chosen))
                if part.tables[n] in self.counts:
                    ids.tally(codes, chosen, counts[n])
        for name, own in zip(part.tables, counts, strict=True):
            if name in self.counts:
                self.counts[name].add(part.entries(name), own)

    def leaks(self) -> list[str]:
        """The numbers and times that only clicks have, such as the time of the click."""
        clicked = np.concatenate(self._clicked)
        present = np.concatenate([~np.isnan(block) for block in self._sample], axis=1)
        if min(clicked.sum(), (~clicked).sum()) < FEWEST_DISTINCT:
            return []
        names = self.settings.numeric + self.settings.timestamps
        return [name for name, own in zip(names, present, strict=True) if (own == clicked).all()]

    def scales(self) -> list[Scale]:
        scales, settings = [], self.settings
        columns = np.concatenate(self._sample, axis=1)
        for name, values in zip(settings.numeric + settings.timestamps, columns, strict=True):
            own = settings.for_column(name)
            assert own.numeric_transform != "auto"
            transform, buckets = own.numeric_transform, own.numeric_buckets
            if is_time := name in settings.timestamps:
                stated = settings.overrides.get(name)
                transform = (stated and stated.numeric_transform) or "standard"
                buckets *= "bucket" in settings.timestamp_tables
            scales.append(fit_scale(name, values, transform, buckets, is_time=is_time))
        return scales
