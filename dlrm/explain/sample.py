"""A bounded, uniform sample of parsed rows, in which a column can be shuffled."""

from collections.abc import Iterator, Sequence

import numpy as np

from dlrm.config import DataConfig
from dlrm.data.encode.columns import Columns
from dlrm.data.encode.parser import single_tables
from dlrm.data.rng import draw

MAX_ROWS, MAX_BYTES = 100_000, 256 << 20
_BLOCK_ROWS = 16_384
_MOST_BLOCKS = 32
"""Many small blocks would pin the heap's freed pages between them."""


class Sample:
    """Shuffling within stretches of a file would hide a column that the file is sorted by."""

    def __init__(self, settings: DataConfig) -> None:
        self._settings = settings
        self._blocks: list[tuple[Columns, np.ndarray]] = []
        """Each with its rows' random draws. The sample is the rows that drew below the limit."""
        self._limit, self._seen = 1.0, 0

    def __len__(self) -> int:
        return sum(len(draws) for _, draws in self._blocks)

    def add(self, columns: Columns) -> None:
        draws = draw(np.arange(self._seen, self._seen + columns.ids.shape[1]), "explain", "sample")
        self._seen += len(draws)
        self._blocks.append(self._below_limit(columns, draws))
        if self._excess() > 1.25 or len(self._blocks) > _MOST_BLOCKS:
            self._shrink()

    def finish(self) -> None:
        """Call it after the last `add`."""
        self._shrink()
        ((self._columns, _),) = self._blocks
        lengths = self._columns.lengths
        self._starts = lengths.cumsum().reshape(lengths.shape) - lengths

    def shuffled(self, column: str | None, order: np.ndarray) -> Iterator[Columns]:
        """The sample in blocks, where row `n` has `column`, if any, from row `order[n]`."""
        for start in range(0, len(order), _BLOCK_ROWS):
            donors = order[start : start + _BLOCK_ROWS]
            yield self._take(np.arange(start, start + len(donors)), column, donors)

    def _take(self, rows: np.ndarray, column: str | None, donors: np.ndarray) -> Columns:
        settings, whole = self._settings, self._columns

        def take(values: np.ndarray, names: Sequence[str]) -> np.ndarray:
            taken = values.take(rows, axis=1)
            for n in (n for n, name in enumerate(names) if name == column):
                taken[n] = values[n, donors]
            return taken

        starts, lengths = (take(a, settings.list_columns()) for a in (self._starts, whole.lengths))
        return whole._replace(
            numbers=take(whole.numbers, settings.number_columns()),
            seconds=take(whole.seconds, settings.timestamps),
            ids=take(whole.ids, list(single_tables(settings).values())),
            labels=whole.labels[..., rows],
            weights=whole.weights[rows] if len(whole.weights) else whole.weights,
            **whole.runs(starts, lengths),
        )

    def _excess(self) -> float:
        size = sum(array.nbytes for columns, _ in self._blocks for array in columns)
        return max(len(self) / MAX_ROWS, size / MAX_BYTES)

    def _shrink(self) -> None:
        """Lowers the limit until the sample fits, and makes one block of it."""
        draws = np.concatenate([draws for _, draws in self._blocks])
        if (fitting := round(len(draws) / max(self._excess(), 1))) < len(draws):
            self._limit = np.partition(draws, fitting)[fitting]
        self._blocks = [self._below_limit(_joined([block for block, _ in self._blocks]), draws)]

    def _below_limit(self, columns: Columns, draws: np.ndarray) -> tuple[Columns, np.ndarray]:
        chosen = draws < self._limit
        return columns.take(chosen), draws[chosen]


def _joined(blocks: Sequence[Columns]) -> Columns:
    joined = Columns(*(np.concatenate(arrays, axis=-1) for arrays in zip(*blocks, strict=True)))

    def by_column(field: str) -> np.ndarray:
        columns = zip(*(block.lists(field) for block in blocks), strict=True)
        return np.concatenate([getattr(joined, field)[:0], *(a for own in columns for a in own)])

    return joined._replace(items=by_column("items"), item_weights=by_column("item_weights"))
