"""Trains the table rows that no training row looks up, but that a later day will."""

from collections.abc import Callable

import numpy as np

from dlrm.data.encode.encoder import Encoder
from dlrm.data.encode.rows import Rows
from dlrm.data.encode.vocabulary import UNKNOWN_ROW
from dlrm.data.rng import draw
from dlrm.data.store.samples import Samples

_SURVEYED_ROWS = 1 << 14
_TIME_FACTOR = 10
"""All of tomorrow's rows take the unknown day, and only some an unknown id."""
_MOST_ROWS = 0.5


class UnseenRows:
    """Sends a share of lookups to a table's unknown row, or to an hour or weekday never seen."""

    def __init__(self, encoder: Encoder, samples: Samples, rate: float) -> None:
        some, vocabularies = samples.spread(_SURVEYED_ROWS), set(encoder.vocabulary_names())
        columns = {*encoder.settings.categorical, *encoder.settings.lists}
        targets: list[tuple[int, int, float]] = []
        for n, table in enumerate(encoder.tables):
            rows = some.ids.ravel()[_first_ids(some, np.arange(len(some.dense)), n)[1]]
            wanted = rate if table.name in columns else rate * _TIME_FACTOR
            if table.name in vocabularies:
                targets.append((n, UNKNOWN_ROW, wanted - _unknown_share(rows)))
            elif table.name not in columns and table.name.endswith((":hour", ":weekday")):
                unseen = np.setdiff1d(np.arange(1, table.rows), rows)
                targets += [(n, row, wanted / len(unseen)) for row in unseen]
        self._first_sequence = len(encoder.tables)
        """Sequences are numbered as tables after the last. Their latest id is the one hidden."""
        for n, (_, of, _) in enumerate(encoder.sequences):
            if of in vocabularies:
                share = _unknown_share(some.sequences[n][some.sequences[n][:, -1] >= 0, -1])
                targets.append((self._first_sequence + n, UNKNOWN_ROW, rate - share))
        tables, rows, shares = np.array([t for t in targets if t[2] > 0]).reshape(-1, 3).T
        self._tables, self._rows = tables.astype(int), rows.astype(int)
        self._bounds = shares.cumsum() / max(shares.sum() / _MOST_ROWS, 1)

    def editor(self, *key: int | str) -> Callable[[Rows, int], None]:
        """For `Samples.batches`. Each row changes in one table at most, as its position decides."""

        def edit(rows: Rows, first: int) -> None:
            draws = draw(first + np.arange(len(rows.dense)), *key, "unseen")
            chosen = np.flatnonzero(draws < self._bounds.max(initial=0))
            targets = np.searchsorted(self._bounds, draws[chosen], "right")
            for n, sequence in enumerate(rows.sequences, self._first_sequence):
                is_own = self._tables[targets] == n
                own, chosen, targets = chosen[is_own], chosen[~is_own], targets[~is_own]
                sequence[own[sequence[own, -1] >= 0], -1] = UNKNOWN_ROW
            is_filled, places = _first_ids(rows, chosen, self._tables[targets])
            rows.ids.put(places, self._rows[targets[is_filled]])

        return edit


def _unknown_share(rows: np.ndarray) -> float:
    return np.count_nonzero(rows == UNKNOWN_ROW) / max(len(rows), 1)


def _first_ids(
    rows: Rows, chosen: np.ndarray, tables: np.ndarray | int
) -> tuple[np.ndarray, np.ndarray]:
    """Which of these rows' bags in these tables hold an id, and where each one's first lies."""
    if rows.lengths is None or rows.starts is None:
        return np.ones(len(chosen), bool), chosen * rows.ids.shape[1] + tables
    own, lengths = np.arange(len(chosen)), rows.lengths[chosen]
    before = (lengths.cumsum(axis=1) - lengths)[own, tables]
    is_filled = lengths[own, tables] > 0
    return is_filled, (rows.starts[chosen] + before)[is_filled]
