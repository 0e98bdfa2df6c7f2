"""Stops a run whose label is given away by a column that nobody chose on purpose."""

from collections import defaultdict

import numpy as np

from dlrm.data.encode.parser import id_tables
from dlrm.data.rng import draw
from dlrm.data.schema.infer import Schema
from dlrm.data.store.split import Split
from dlrm.errors import DlrmError

_ROWS_A_CLASS, _CELLS_A_CLASS = 10_000, 2_000_000
_MOST_ERRORS, _LEAST_SHARE = 0.02, 0.5
_LEAST_CAUGHT, _LEAST_IN_A_BIN, _MOST_BINS = 20, 4, 64
_FLAGS = {"timestamps": "--timestamps", "lists": "--lists", "numeric": "--numeric"}


def refuse_leaks(schema: Schema, split: Split) -> None:
    """A column leaks if its bins, chosen on half of the rows, find half of a class among the
    other rows with under 2% of errors. The class is the rarer one, or the clicks."""
    settings = schema.settings
    suspects = [name for name in settings.feature_columns() if name in schema.guessed]
    totals = np.array([split.log.rows - split.log.clicks, split.log.clicks])
    if not suspects or not totals.all():
        return
    rates = np.minimum(min(_ROWS_A_CLASS, _CELLS_A_CLASS / len(suspects)) / totals, 1)
    labels, numbers, columns = _sample(schema, split, rates)
    # Where later rows validate, an id that is only ever seen in one stretch gives nothing away.
    halves = numbers >= split.log.rows // 2 if split.is_by_time else draw(numbers, "halves") < 0.5
    leaks = []
    for name in suspects:
        rows, values = columns[name]
        bins = _bins(values, labels[rows])
        for side in {1, int(totals.argmin())}:
            errors = _MOST_ERRORS * min(1, 2 * totals[1 - side] / totals.sum())
            tolerated = errors / (1 - errors) * rates[1 - side] / rates[side]
            if name not in leaks and _decides(rows, bins, labels == side, halves, tolerated):
                leaks.append(name)
    if leaks:
        roles = defaultdict(list)
        for name in leaks:
            flags = (flag for role, flag in _FLAGS.items() if name in getattr(settings, role))
            roles[next(flags, "--categorical")].append(name)
        keep = " ".join(f"{flag} {','.join(names)}" for flag, names in roles.items())
        raise DlrmError(
            f"the label {settings.label!r} is given away by {', '.join(leaks)}: on held-out rows, "
            "each alone all but decides it, as happens with what is only known afterwards. Leave "
            f"such columns out with --ignore {','.join(leaks)}, or list the ones to use in "
            f"--features. To keep one, name its role: {keep}"
        )


def _sample(
    schema: Schema, split: Split, rates: np.ndarray
) -> tuple[np.ndarray, np.ndarray, dict[str, tuple[np.ndarray, np.ndarray]]]:
    """Some rows' labels and places, and each column's values with their rows among them."""
    settings, count = schema.settings, 0
    labels, numbers, found = [], [], defaultdict(list)
    for block, fates in split.blocks():
        chosen = draw(fates.numbers, "leaks") < np.where(block.labels, rates[1], rates[0])
        columns, rows = block.take(chosen), count + np.arange(chosen.sum())
        count += len(rows)
        labels.append(columns.labels)
        numbers.append(fates.numbers[chosen])
        dense = [*columns.numbers, *columns.seconds]
        for name, values in zip(settings.numeric + settings.timestamps, dense, strict=True):
            found[name].append((rows, values))
        for name, (lengths, ids) in zip(id_tables(settings), columns.by_table(), strict=True):
            found[name].append((rows if lengths is None else rows.repeat(lengths), ids))
            if lengths is not None:
                found[name].append((rows[lengths == 0], lengths[lengths == 0] - 1))
    joined = {
        name: (np.concatenate([p[0] for p in parts]), np.concatenate([p[1] for p in parts]))
        for name, parts in found.items()
    }
    return np.concatenate(labels), np.concatenate(numbers), joined


def _bins(values: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """A bin for each id or common number, for the numbers between those, and for missing ones."""
    if values.dtype.kind == "f":
        present = ~np.isnan(values)
        each = (np.sort(values[present & (labels == side)]) for side in (0, 1))
        edges = np.unique(np.concatenate([v[:: max(len(v) // _MOST_BINS, 20)] for v in each]))
        places = np.searchsorted(edges, values) + np.searchsorted(edges, values, "right")
        values = np.where(present, places, -1)
    return np.unique(values, return_inverse=True)[1]


def _decides(
    rows: np.ndarray, bins: np.ndarray, wanted: np.ndarray, halves: np.ndarray, tolerated: float
) -> bool:
    """`tolerated` is how many other rows may be caught for each wanted one."""
    caught, size = np.zeros(len(wanted), bool), bins.max() + 2
    for fitted in halves[rows], ~halves[rows]:
        # Rare values share a bin, which catches a column that decides by being present.
        is_rare = np.bincount(bins[fitted], minlength=size) < _LEAST_IN_A_BIN
        pooled = np.where(is_rare[bins], size - 1, bins)
        hits, misses = (
            np.bincount(pooled[fitted & (wanted[rows] == side)], minlength=size)
            for side in (True, False)
        )
        caught[rows[~fitted & (misses < tolerated * hits)[pooled]]] = True
    right, wrong = (caught & wanted).sum(), (caught & ~wanted).sum()
    return bool(
        right >= max(_LEAST_CAUGHT, _LEAST_SHARE * wanted.sum()) and wrong <= tolerated * right
    )
