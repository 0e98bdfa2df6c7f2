"""Scores together the requests that arrive while earlier ones are scored. There is no timer."""

import asyncio
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

from dlrm.serving.limits import MAX_ROWS, Query
from dlrm.serving.monitoring import Monitor
from dlrm.serving.scoring import Answer, score_together
from dlrm.serving.watcher import ModelWatcher


class Batcher:
    def __init__(self, watcher: ModelWatcher, monitor: Monitor) -> None:
        self._watcher, self._monitor = watcher, monitor
        self._waiting: deque[tuple[Query, asyncio.Future[Answer]]] = deque()
        self._draining: asyncio.Task[None] | None = None
        self._thread = ThreadPoolExecutor(1, "scoring")

    def submit(self, query: Query) -> asyncio.Future[Answer]:
        future = asyncio.get_running_loop().create_future()
        self._waiting.append((query, future))
        if self._draining is None or self._draining.done():
            self._draining = asyncio.create_task(self._drain())
        return future

    async def _drain(self) -> None:
        loop = asyncio.get_running_loop()
        while self._waiting:
            queries, futures = zip(*self._next_batch(), strict=True)
            try:
                answers = await loop.run_in_executor(self._thread, self._score, queries)
            except Exception as error:
                answers = [error] * len(queries)
            for future, answer in zip(futures, answers, strict=True):
                if future.cancelled():
                    continue
                if isinstance(answer, Exception):
                    future.set_exception(answer)
                else:
                    future.set_result(answer)

    def _next_batch(self) -> Iterator[tuple[Query, asyncio.Future[Answer]]]:
        rows = 0
        while self._waiting and (rows := rows + self._waiting[0][0].size) <= MAX_ROWS:
            yield self._waiting.popleft()

    def _score(self, queries: Sequence[Query]) -> list[Answer | Exception]:
        return score_together(self._watcher.predictor, queries, self._monitor)
