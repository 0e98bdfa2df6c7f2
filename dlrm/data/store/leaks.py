"""Stops a run whose label is given away by a column that nobody chose on purpose."""

import itertools
from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from dlrm.config.data import FEATURE_ROLES
from dlrm.data.rng import draw
from dlrm.data.schema.infer import Schema
from dlrm.data.store.spill import Spill
from dlrm.data.store.split import Split
from dlrm.data.threads import map_ahead
from dlrm.errors import DlrmError

_ROWS_A_CLASS, _CELLS_A_CLASS = 10_000, 2_000_000
_MOST_ERRORS, _LEAST_SHARE = 0.02, 0.5
_FEW_IDS, _LEAST_SHARE_BY_IDS = 20, 0.9
_SPANS, _STRETCHES = ((0, 1), (0, 0.5), (0.75, 1), (0.9, 1)), 100
_LEAST_CAUGHT, _LEAST_IN_A_BIN, _MOST_BINS = 20, 4, 64
_COPY_CORRELATION, _LEAST_COMPARED = 0.999, 100


class _Trial(NamedTuple):
    """Masks over the sampled rows."""

    span: np.ndarray
    wanted: np.ndarray
    """The class to be found."""
    halves: np.ndarray
    tolerated: float
    """How many other rows may be caught for each wanted one."""


def refuse_leaks(schema: Schema, spill: Spill, split: Split) -> None:
    settings = schema.settings
    suspects = schema.suspects()
    for line, label in enumerate(settings.labels if suspects else []):
        find = _deciding_columns if label in settings.binary_labels else _copies
        if leaks := find(schema, spill, split, line, suspects):
            for name in leaks:
                if table := settings.sequences.get(name):
                    raise DlrmError(
                        f"the label {label!r} is given away by {name}: whether it holds the row's "
                        f"own {table}, or how long it is, all but decides it, as happens with a "
                        "history that was built after the event. Build it from earlier events "
                        f"only. If it was, set data.overrides.{name}.leak_check=false"
                    )
            roles = defaultdict(list)
            for name in leaks:
                role = next(role for role in FEATURE_ROLES if name in getattr(settings, role))
                roles[f"--{role}".replace("_", "-")].append(name)
            keep = " ".join(f"{flag} {','.join(names)}" for flag, names in roles.items())
            raise DlrmError(
                f"the label {label!r} is given away by {', '.join(leaks)}: on held-out rows, each "
                "alone all but decides it, as happens with what is only known afterwards. Leave "
                f"such columns out with --ignore {','.join(leaks)}, or list the ones to use in "
                f"--features. To keep one, name its role: {keep}"
            )


def _rows_a_class(schema: Schema, suspects: list[str]) -> float:
    cells = sum(schema.settings.own(name).vector_length or 1 for name in suspects)
    return min(_ROWS_A_CLASS, _CELLS_A_CLASS / cells)


def _copies(
    schema: Schema, spill: Spill, split: Split, line: int, suspects: list[str]
) -> list[str]:
    """The columns that put the rows in a number's own order, as it does in other units."""
    known = sum(map(len, split.log.labels(line)))
    rate = _rows_a_class(schema, suspects) / max(known, 1)
    labels, _, views = _sample(schema, spill, split, line, lambda _: rate)

    def is_copy(values: np.ndarray) -> bool:
        if (present := ~np.isnan(values)).sum() < max(_LEAST_COMPARED, len(values) / 2):
            return False
        ranks = [_ranks(each[present]) for each in (labels, values)]
        return all(map(np.ptp, ranks)) and abs(np.corrcoef(ranks)[0, 1]) > _COPY_CORRELATION

    numbers = set(schema.settings.number_columns())
    return [n for n in suspects if n in numbers and any(is_copy(values) for _, values in views[n])]


def _ranks(values: np.ndarray) -> np.ndarray:
    return np.unique(values, return_inverse=True)[1]


def _deciding_columns(
    schema: Schema, spill: Spill, split: Split, line: int, suspects: list[str]
) -> list[str]:
    """A column leaks if its bins, chosen on half of the rows, find half of a class among the
    other rows with under 2% of errors. The class is the rarer one, or the clicks."""
    total, totals = split.log.rows, np.zeros(2, int)
    for labels in split.log.labels(line):
        totals += [np.count_nonzero(labels == 0), np.count_nonzero(labels)]
    if not totals.all():
        return []
    rates = np.minimum(_rows_a_class(schema, suspects) / totals, 1)
    labels, numbers, views = _sample(
        schema, spill, split, line, lambda labels: np.where(labels, rates[1], rates[0])
    )
    labels = labels.astype(int)
    # Where later rows validate, an id that is only ever seen in one stretch gives nothing away.
    stretches = numbers * _STRETCHES // total
    halves = stretches % 2 == 0 if split.is_by_time else draw(numbers, "halves") < 0.5
    trials = []
    for start, stop in _SPANS:  # A column may have been logged for only part of the time.
        span = (start * total <= numbers) & (numbers < stop * total)
        sizes = np.bincount(labels[span], minlength=2)
        shares = sizes / rates / max((sizes / rates).sum(), 1)
        for side in {1, int(shares.argmin())} if sizes.min() >= _LEAST_CAUGHT else ():
            errors = _MOST_ERRORS * min(1, 2 * shares[1 - side])
            tolerated = errors / (1 - errors) * rates[1 - side] / rates[side]
            trials.append(_Trial(span, labels == side, halves, tolerated))

    def leaks_in(name: str) -> bool:
        binned = [(rows, *_bins(values, labels[rows])) for rows, values in views[name]]
        return any(_decides(*view, trial) for view in binned for trial in trials)

    return list(itertools.compress(suspects, map_ahead(leaks_in, suspects)))


def _sample(
    schema: Schema,
    spill: Spill,
    split: Split,
    line: int,
    rate: Callable[[np.ndarray], np.ndarray | float],
) -> tuple[np.ndarray, np.ndarray, dict[str, list[tuple[np.ndarray, np.ndarray]]]]:
    """Some rows' labels and places, and views of each column: values, with the row of each.

    `line` says which label, and `rate` gives a row's chance from it. Rows without it are left out.
    """
    blocks, numbers = [], []
    for block, fates in split.blocks():
        own = np.atleast_2d(block.labels)[line]
        chosen = (draw(fates.numbers, "leaks") < rate(own)) & ~np.isnan(own)
        blocks.append(block.take(chosen))
        numbers.append(fates.numbers[chosen])
    labels = np.concatenate([np.atleast_2d(block.labels)[line] for block in blocks])
    rows, settings = np.arange(len(labels)), schema.settings
    dense = np.hstack([np.vstack([block.numbers, block.seconds]) for block in blocks])
    views = defaultdict(list)
    for name, values in zip(settings.number_columns() + settings.timestamps, dense, strict=True):
        views[name].append((rows, values))
    for table, parts in enumerate(zip(*(block.by_table() for block in blocks), strict=True)):
        name, ids = spill.tables[table], np.concatenate([ids for _, ids in parts])
        if name in settings.lists:
            lengths = np.concatenate([lengths for lengths, _ in parts])
            views[name] = [(rows.repeat(lengths), ids), (rows, lengths.astype(float))]
        elif name in settings.sequences:
            lengths = np.concatenate([lengths for lengths, _ in parts])
            ((_, own), _), owners = views[settings.sequences[name]], rows.repeat(lengths)
            is_own = ids == own[owners]
            is_last = np.diff(owners, append=-1) != 0
            views[name] = [(rows, np.isin(rows, owners[at])) for at in (is_own, is_own & is_last)]
            views[name].append((rows, lengths.astype(float)))
        elif name in settings.categorical:
            is_present = (ids if name in spill.hashed else spill.keys(table, ids)) != 0
            views[name] = [(rows, ids), (rows, is_present)]
    return labels, np.concatenate(numbers), views


def _bins(values: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, float]:
    """A bin for each id or common number, for the numbers between those, and for missing ones.

    Also the share of a class that they must find: among many ids, a few may honestly be sure.
    """
    if values.dtype.kind == "f":
        present = ~np.isnan(values)
        each = (np.sort(values[present & (labels == side)]) for side in (0, 1))
        edges = np.unique(np.concatenate([v[:: max(len(v) // _MOST_BINS, 20)] for v in each]))
        places = np.searchsorted(edges, values) + np.searchsorted(edges, values, "right")
        return np.where(present, places + 1, 0), _LEAST_SHARE
    distinct, bins = np.unique(values, return_inverse=True)
    return bins, _LEAST_SHARE if len(distinct) <= _FEW_IDS else _LEAST_SHARE_BY_IDS


def _decides(rows: np.ndarray, bins: np.ndarray, share: float, trial: _Trial) -> bool:
    rows, bins = rows[trial.span[rows]], bins[trial.span[rows]]
    size, halves = bins.max(initial=0) + 1, trial.halves[rows]
    cells = (bins * 2 + halves) * 2 + trial.wanted[rows]
    misses, hits = np.bincount(cells, minlength=4 * size).reshape(size, 2, 2).T
    is_sure = (misses < trial.tolerated * hits) & (hits >= _LEAST_IN_A_BIN)
    caught = np.zeros(len(trial.span), bool)
    caught[rows[is_sure[1 - halves, bins]]] = True
    right, wrong = (caught & trial.wanted).sum(), (caught & ~trial.wanted).sum()
    least = max(_LEAST_CAUGHT, share * (trial.wanted & trial.span).sum())
    return bool(right >= least and wrong <= trial.tolerated * right)
