"""Fits an encoder to the training rows alone, and then one that knows the held-out ids too."""

import threading
import unicodedata
from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from dlrm.config import DataConfig
from dlrm.config.data import Transform
from dlrm.data.encode.columns import Columns
from dlrm.data.encode.encoder import Encoder
from dlrm.data.encode.history import History
from dlrm.data.encode.numeric import Scale, fit_scale, fit_vector_scale, fit_weight_scale
from dlrm.data.encode.parser import id_columns, id_tables
from dlrm.data.encode.vocabulary import Entries, IdTable, Vocabularies
from dlrm.data.rng import draw
from dlrm.data.schema.guess import respelling
from dlrm.data.schema.infer import ALL_DIFFERENT, FEWEST_DISTINCT, Schema, wanted_ids
from dlrm.data.store.counting import Counted, count_groups
from dlrm.data.store.labels import LabelSummary
from dlrm.data.store.search import choose_groups
from dlrm.data.store.spill import Spill
from dlrm.data.store.split import Fates, Split
from dlrm.data.threads import map_ahead
from dlrm.errors import DlrmError

_SAMPLE_ROWS, _SAMPLE_CELLS = 200_000, 16_000_000
_MOST_CODES, _MOST_STRANGERS = 256, 0.5
_KEYWORDS, _FIRST_IDS = 256, 2000


class Fitted(NamedTuple):
    encoder: Encoder
    final_encoder: Encoder | None
    """With the held-out rows' ids, where there are such rows."""
    notes: list[str]
    counted: Counted | None = None


class _Table(NamedTuple):
    table: IdTable | None
    """None for a column that turned out to hold a different id in each row."""
    stages: list[tuple[Entries, np.ndarray]]
    """Its vocabulary with its ids' ages: from the training rows, then with the held-out ones."""
    notes: list[str]


def fit_encoders(
    schema: Schema,
    spill: Spill,
    split: Split,
    base: Encoder | None,
    history: History,
    pretrained: Mapping[str, Entries],
    resumed: bool,
) -> Fitted:
    """The `pretrained` ids of a table take its first rows after the base's, in their order.

    If `resumed`, they come from the run and not from a file.
    """
    settings = schema.settings
    given = {n: spill.dictionaries[spill.tables.index(n)].add(*e) for n, e in pretrained.items()}
    census = _Census(settings, spill, split)
    tasks = [label.task(base.tasks[n] if base else None) for n, label in enumerate(census.labels)]

    def fit_table(n: int) -> _Table:
        name, seen = spill.tables[n], spill.dictionaries[n].entries()
        table = IdTable(
            name,
            spill.hashed.get(name, 0),
            name in spill.hashed,
            round(census.ids[n] / census.rows, 3),
        )
        counts, with_held_out = census.sightings(n) * (seen.keys != 0)
        different = (
            counts.sum() == np.count_nonzero(counts) >= max(FEWEST_DISTINCT * 0.9, census.rows / 2)
        )
        if different and name in may_go:
            return _Table(None, [], [f"{name} {ALL_DIFFERENT}"])
        last_seen = base.vocabularies.ages(n) + 1 if base else np.empty(0, np.int32)
        rows, ages = np.arange(len(last_seen)), np.pad(last_seen, (0, len(counts) - len(last_seen)))
        stages, notes = [], _compare_spellings(name, seen, name in settings.lists)
        for sequence in [own for own, of in settings.sequences.items() if of == name]:
            both = (census.counts[at].sum(axis=1) for at in (spill.tables.index(sequence), n))
            notes += [] if table.hashed else _compare_history(sequence, name, seen, *both)
        if name in given:
            is_added = given[name] >= len(rows)
            rows = np.concatenate([rows, given[name][is_added]])
            if not resumed:
                notes.append(
                    _renewal(name, settings, counts[given[name]], is_added)
                    if base
                    else _coverage(name, settings, counts, rows)
                )
        for seen_now in [counts, with_held_out] * (not table.hashed):
            ages[seen_now > 0] = 0
            rows = _choose(seen.keys, seen_now, ages, rows, settings, columns[name])
            stages.append((seen.take(rows), ages[rows]))
        return _Table(table, stages, notes)

    columns = id_tables(settings)
    may_go = schema.guessed.intersection(settings.categorical) - wanted_ids(settings)
    fitted = list(map_ahead(fit_table, range(len(columns))))
    tables = [each.table for each in fitted if each.table]
    row_ids = [name for name, each in zip(columns, fitted, strict=True) if not each.table]
    kept = [name for name in settings.categorical if name not in row_ids]
    settings = settings.model_copy(
        update={"train": [], "valid": [], "categorical": kept, "ignore": settings.ignore + row_ids}
    )
    unset = (name for name in settings.sequences if not settings.for_column(name).max_length)
    settings = settings.with_overrides({n: {"max_length": census.longest[n]} for n in unset})
    notes = [note for each in fitted for note in each.notes]
    if not settings.feature_columns():
        reasons = "".join(f"; {note}" for note in [*schema.notes, *notes])
        raise DlrmError(f"there is no column to learn from, beside the label{reasons}")
    groups = choose_groups(settings, tasks, spill, split)
    settings = settings.model_copy(update={"statistics": groups})
    counted = (
        count_groups(groups, kept, tasks, spill, split, base.statistics if base else None)
        if groups
        else None
    )
    scales = base.scales if base else census.scales() + (counted.scales if counted else [])
    weight_scales = base.weight_scales if base else census.weight_scales()
    history = history.with_run(split.sketch)
    stages = zip(*(each.stages for each in fitted if each.stages), strict=True)
    encoder, *final = (
        Encoder(
            settings,
            scales,
            Vocabularies.build(tables, next(stages, [])),
            history,
            counted and counted.stages[stage],
            tasks,
            weight_scales,
        )
        for stage in range(1 + (census.held_out > 0))
    )
    days = {f"{name}:day" for name in settings.timestamps}
    names = Counter([*(table.name for table in encoder.tables), *days.intersection(kept)])
    if twice := [name for name, count in names.items() if count > 1]:
        raise DlrmError(f"the column {twice[0]!r} has the name of a derived table: rename it")
    return Fitted(encoder, final[0] if final else None, notes, counted)


def _compare_spellings(name: str, seen: Entries, are_lists: bool) -> list[str]:
    """Refuses one id in two spellings. `Drama` beside `drama.` may be meant, and gets a note."""
    words = seen.text[:_FIRST_IDS].to_pylist()
    latest = set(seen.text[-_FIRST_IDS // 4 :].to_pylist())
    if advice := respelling(latest, set(words), are_lists):
        raise DlrmError(f"in the column {name!r}, {advice}")
    first: dict[str, str] = {}
    for word in sorted(words) if len(words) <= _KEYWORDS else []:
        plain = unicodedata.normalize("NFKC", word).casefold().removesuffix(".")
        if first.setdefault(plain, word) != word:
            return [f"{name} holds both {first[plain]!r} and {word!r}, which are different ids"]
    return []


def _compare_history(
    sequence: str, item: str, seen: Entries, in_history: np.ndarray, as_item: np.ndarray
) -> list[str]:
    """A note if the history's ids are mostly not the item's. Old items alone may be the cause."""
    if not in_history.any():
        return [f"warning: {sequence} is empty in every row"]
    strangers = in_history * (as_item == 0)
    if (share := strangers.sum() / in_history.sum()) < _MOST_STRANGERS:
        return []
    theirs, ours = (seen.text[c.argmax()].as_py() for c in (strangers, as_item * (seen.keys != 0)))
    return [
        f"warning: {share:.0%} of the ids in {sequence}, such as {theirs[:40]!r}, are never in "
        f"{item}, which holds {ours[:40]!r}. Check their spelling and "
        f"data.overrides.{sequence}.list_separator, and name any padding in its `missing`"
    ]


def _coverage(name: str, settings: DataConfig, counts: np.ndarray, given: np.ndarray) -> str:
    """A note on how much of the training rows the pretrained ids cover."""
    file = settings.own(name).vectors
    if not (covered := counts[given].sum()):
        raise DlrmError(f"{file} has no id in common with the training rows' {name!r}")
    return f"{name} starts from {file}, which has {covered / counts.sum():.1%} of its training ids"


def _renewal(name: str, settings: DataConfig, counts: np.ndarray, is_added: np.ndarray) -> str:
    """A note on what a later day's file changes. Both arrays go by the file's ids."""
    own, added, known = settings.own(name), is_added.sum(), (~is_added).sum()
    note = f"{name} takes {added:,} new ids from {own.vectors}"
    if not (known or counts.any()):
        return f"warning: {note}, but neither the run nor the training rows have any of them"
    return note + f", which also replaces {known:,} of its vectors" * bool(own.freeze)


def _choose(
    keys: np.ndarray,
    counts: np.ndarray,
    ages: np.ndarray,
    known: np.ndarray,
    settings: DataConfig,
    column: str,
) -> np.ndarray:
    """A vocabulary, as places in the dictionary: the known ids, then new ones from the most
    frequent down. Once it is full, they take the rows of the least recently seen, or the rarest.
    No id of a pretrained table loses its row."""
    own, settings = settings.own(column), settings.for_column(column)
    if own.freeze:
        return known
    is_new = counts >= settings.min_count
    is_new[known] = False
    new = np.flatnonzero(is_new)
    new = new[np.lexsort((keys[new], -counts[new]))]
    room = len(new) if settings.max_ids is None else max(settings.max_ids - len(known), 0)
    rows, waiting = np.concatenate([known, new[:room]]), new[room:][: len(known)]
    if len(waiting) and not own.vectors:
        stale = np.lexsort((-np.arange(len(known)), counts[known], -ages[known]))[: len(waiting)]
        is_better = counts[waiting] > counts[known[stale]]
        rows[stale[is_better]] = waiting[is_better]
    return rows


def _are_codes(values: np.ndarray) -> bool:
    """Whether these are few whole numbers, each common enough for a bucket of its own."""
    some = values[: 100 * _MOST_CODES]
    if (some > np.floor(some)).any():
        return False
    counts = np.unique(some[~np.isnan(some)], return_counts=True)[1]
    return 0 < len(counts) <= _MOST_CODES and float(np.quantile(counts, 0.1)) >= 10


class _Census:
    """One pass over the log: exact counts of ids, and a sample of the training rows' numbers."""

    def __init__(self, settings: DataConfig, spill: Spill, split: Split) -> None:
        from dlrm.kernels import ids

        self.settings, self._sample = settings, []
        self.rows = self.held_out = 0
        self.labels = [LabelSummary(name, settings) for name in settings.labels]
        self.ids = [0] * len(spill.tables)
        self.counts = [np.zeros((len(each), 2), np.int64) for each in spill.dictionaries]
        """For each table, its ids' counts in the training rows and in the held-out rows."""
        self._tables = np.array([*id_columns(settings).values()])
        self.longest = dict.fromkeys(settings.sequences, 1)
        self._weights = {name: list[np.ndarray]() for name in settings.weighted_lists()}
        locks = [threading.Lock() for _ in spill.tables]
        width = max(len(settings.number_columns()) + len(settings.timestamps), 1)
        rate = min(_SAMPLE_ROWS, _SAMPLE_CELLS // width) / split.log.rows

        def count(block: tuple[Columns, Fates]) -> tuple[Columns, Fates]:
            columns, fates = block
            sides = np.where(fates.train, 0, np.where(fates.held_out, 1, -1)).astype(np.int8)
            for n, (lengths, places) in enumerate(columns.by_table()):
                own = sides if lengths is None else sides.repeat(lengths)
                with locks[n]:
                    self.ids[n] += int(np.count_nonzero(own == 0))
                    if spill.tables[n] not in spill.hashed:
                        ids.tally(places, own, self.counts[n])
            return block

        for columns, (numbers, train, held_out, *_) in map_ahead(count, split.blocks()):
            self.rows += int(train.sum())
            self.held_out += int(held_out.sum())
            sequences = columns.lengths[len(settings.lists) :]
            for name, lengths in zip(settings.sequences, sequences, strict=True):
                self.longest[name] = int(lengths.max(initial=self.longest[name]))
            for summary, labels in zip(self.labels, np.atleast_2d(columns.labels), strict=True):
                summary.add(labels[train], labels[held_out])
            some = np.flatnonzero(is_sampled := train & (draw(numbers, "statistics") < rate))
            for name, sample in self._weights.items():
                n = settings.lists.index(name)
                sample.append(
                    columns.lists("item_weights")[n][is_sampled.repeat(columns.lengths[n])]
                )
            self._sample.append(np.vstack([columns.numbers[:, some], columns.seconds[:, some]]))

    def sightings(self, table: int) -> np.ndarray:
        """[2, ids]: how often each was seen in training rows, and with the held-out rows too.

        One event recurs in as many later histories as they are long, so there it counts that much
        less. It may also have had a row of its own, so the larger of the two counts is taken.
        """
        own, *sequences = np.flatnonzero(self._tables == table)
        counts = self.counts[own].T.copy()
        counts[1] += counts[0]
        for n in sequences:
            events = self.counts[n].cumsum(axis=1).T / max(self.ids[n] / self.rows, 1)
            counts = np.maximum(counts, np.ceil(events).astype(np.int64))
        return counts

    def weight_scales(self) -> list[Scale]:
        return [
            fit_weight_scale(name, np.concatenate(sample), self._own_transform(name))
            for name, sample in self._weights.items()
        ]

    def _own_transform(self, name: str) -> Transform:
        return self.settings.own(name).numeric_transform or "standard"

    def scales(self) -> list[Scale]:
        scales, settings = list[Scale](), self.settings
        names = settings.number_columns() + settings.timestamps
        for n, (name, values) in enumerate(zip(names, np.hstack(self._sample), strict=True)):
            if length := settings.own(name).vector_length:
                part, transform = f"{name}[{n - names.index(name)}]", self._own_transform(name)
                scales.append(fit_vector_scale(part, values, transform, length))
                continue
            own = settings.for_column(name)
            assert own.numeric_transform != "auto"
            transform, buckets = own.numeric_transform, own.numeric_buckets
            if is_time := name in settings.timestamps:
                transform = self._own_transform(name)
                buckets *= "bucket" in settings.timestamp_tables
            if buckets and not own.changed("numeric_buckets") and _are_codes(values):
                buckets = _MOST_CODES
            scales.append(fit_scale(name, values, transform, buckets, is_time=is_time))
        return scales
