"""Batches from a store, in order or shuffled."""

from __future__ import annotations

import functools
import mmap
from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from dlrm.data.encode.rows import Rows
from dlrm.data.rng import shuffled
from dlrm.data.threads import cores, map_ahead

if TYPE_CHECKING:
    from dlrm.batch import Batch

CHUNK_ROWS = 256
WINDOW_CHUNKS = 512
_SPAN_BYTES, _SPAN_BATCHES = 8 << 20, 256
_LARGE_BYTES = 1 << 30


class Samples:
    def __init__(self, rows: Rows, clicks: int) -> None:
        self._rows = rows
        self._bytes = sum(array.nbytes for array in rows.arrays().values())
        self.users = rows.users
        self.click_rate = clicks / max(len(self), 1)
        """Of a lone binary label."""

    def __len__(self) -> int:
        return len(self._rows.dense)

    def spread(self, count: int) -> Rows:
        """Up to `count` rows from all over."""
        return self._rows.take(np.arange(0, len(self), -(-len(self) // count) or 1))

    def batches(
        self,
        batch_size: int,
        start: int = 0,
        shuffle: tuple[int, int] | None = None,
        edit: Callable[[Rows, int], None] | None = None,
        share: Callable[[int], slice] | None = None,
    ) -> Generator[Batch, None, None]:
        """One pass, less its first `start` rows. `shuffle` is (seed, epoch), and fixes the order.

        `edit` may change copies of the rows, and is told the first one's position in the pass.
        `share` picks one device's part of a batch of so many rows, and only that part is read.
        The next few megabytes are gathered in the background while these are in use.
        """
        from dlrm.batch import Place

        order = _Shuffle(len(self), shuffle, self._request).rows if shuffle else np.arange
        row_bytes = self._bytes // max(len(self), 1)
        span = batch_size * min(max(_SPAN_BYTES // (row_bytes * batch_size + 1), 1), _SPAN_BATCHES)

        def read(first: int, stop: int) -> Rows:
            rows = self._rows.take(order(first, stop) if first < stop else np.arange(0))
            if edit:
                edit(rows, first)
            return rows

        def read_share(first: int, share: Callable[[int], slice]) -> Batch:
            total = min(batch_size, len(self) - first)
            start, stop, _ = share(total).indices(total)
            return replace(read(first + start, first + stop).batch(), place=Place(start, total))

        def gather(first: int) -> list[Batch]:
            stop = min(first + span, len(self))
            if share:
                return [read_share(n, share) for n in range(first, stop, batch_size)]
            rows = read(first, stop)
            return [rows.batch(n, n + batch_size) for n in range(0, len(rows.dense), batch_size)]

        threads = 2 if cores() >= 4 else 1
        with closing(map_ahead(gather, range(start, len(self), span), threads)) as spans:
            for batches in spans:
                yield from batches

    def _request(self, chunks: np.ndarray) -> None:
        """Asks the disk for just these chunks. On a page fault the system would read ten times as
        much, which is wasted where the store does not stay in memory."""
        if self._bytes < _LARGE_BYTES:
            return
        starts = self._rows.starts
        # The ids come after the `starts` that locate them.
        for array in reversed(self._rows.arrays().values()):
            if not isinstance(array.base, mmap.mmap):
                continue
            bounds = np.stack([chunks, chunks + CHUNK_ROWS], axis=1)
            is_by_id = array is self._rows.ids or array is self._rows.id_weights
            if is_by_id and starts is not None:
                bounds = np.where(bounds < len(self), starts.take(bounds, mode="clip"), len(array))
            for first, end in (bounds * array.strides[0]).tolist():
                if first < end:
                    page = first - first % mmap.PAGESIZE
                    array.base.madvise(mmap.MADV_WILLNEED, page, end - page)


class _Shuffle:
    """Deals chunks of consecutive rows into windows, and shuffles the rows of each window.

    So the disk is read a chunk at a time, and still every window draws on the whole store.
    """

    def __init__(
        self, count: int, key: tuple[int, int], request: Callable[[np.ndarray], None]
    ) -> None:
        self._count, self._key, self._request = count, key, request
        chunks = shuffled(np.arange(0, count, CHUNK_ROWS), *self._key, "chunks")
        # Windows of even size, since a small last one would be poorly mixed.
        self._windows = np.array_split(chunks, max(-(-len(chunks) // WINDOW_CHUNKS), 1))
        sizes = [np.minimum(count - window, CHUNK_ROWS).sum() for window in self._windows]
        self._starts = np.cumsum([0, *sizes])
        self._window = functools.lru_cache(2)(self._shuffled)

    def rows(self, start: int, stop: int) -> np.ndarray:
        """The rows at these positions of the epoch."""
        first, last = np.searchsorted(self._starts, [start, stop - 1], side="right") - 1
        pieces = [
            self._window(n)[max(start - self._starts[n], 0) : stop - self._starts[n]]
            for n in range(first, last + 1)
        ]
        return np.concatenate(pieces)

    def _shuffled(self, window: int) -> np.ndarray:
        self._request(np.sort(self._windows[window]))
        rows = (self._windows[window][:, None] + np.arange(CHUNK_ROWS)).ravel()
        return shuffled(rows[rows < self._count], *self._key, "window", window)
