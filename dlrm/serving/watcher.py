"""Keeps the model that a run folder holds now, loaded and warm."""

import gc
import os
import threading
import weakref
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from dlrm.checkpoint import RunFolder
from dlrm.checkpoint.snapshot import MANIFEST
from dlrm.inference.predictor import Predictor, load
from dlrm.model import Model
from dlrm.notes import log
from dlrm.parallel.graphs import MAX_SHAPES, WARM_UP_CALLS
from dlrm.serving.malloc import return_freed_pages

_POLL_SECONDS = 0.5


class ModelWatcher:
    """`predictor` is replaced whole, so a reader gets the old model or the new one."""

    def __init__(self, run: Path, load_options: Mapping[str, Any]) -> None:
        self._run, self._load_options = run, load_options
        self.swaps = 0
        self.problem: str | None = None
        """Why the model that the run holds now is not the one being served."""
        self._retired = weakref.WeakSet[Model]()
        self._files = _file_stamps(folder := run.resolve())
        self._serve(RunFolder(folder).best().path)

    @contextmanager
    def watching(self) -> Iterator[None]:
        stopped = threading.Event()

        def watch() -> None:
            while not stopped.wait(_POLL_SECONDS):
                self._free_retired()
                self.refresh()

        thread = threading.Thread(target=watch, name="model watcher")
        thread.start()
        try:
            yield
        finally:
            stopped.set()
            thread.join()

    def refresh(self) -> None:
        """Swaps in the run's model if it has changed. A failure is tried again when files do."""
        try:
            folder = Path(os.path.realpath(self._run))
            if (files := _file_stamps(folder)) == self._files:
                return
            self._files = files
            # Verifying here would pass over a damaged checkpoint, for one older than ours.
            checkpoint = RunFolder(folder).best(verify=None).path
            if _file_stamps(checkpoint) != self._served_files:
                old = self.predictor.model
                self._serve(checkpoint)
                self._retired.add(old)
                self.swaps += 1
            self.problem = None
        except Exception as error:  # Whatever is wrong with the new model, the old one works.
            self.problem = str(error)
            log.warning("%s; still serving %s", error, self.checkpoint)

    def _serve(self, checkpoint: Path) -> None:
        files = _file_stamps(checkpoint)
        # A thread keeps its OpenMP workers until it ends, and idle ones slow down those that score.
        with ThreadPoolExecutor(1, "loading") as thread:
            predictor = thread.submit(self._load_warm, checkpoint).result()
        self.predictor, self.checkpoint, self._served_files = predictor, checkpoint, files
        log.info("serving %s", checkpoint)

    def _load_warm(self, checkpoint: Path) -> Predictor:
        mapped = load(checkpoint, **self._load_options)
        self._retired.add(mapped.model)
        _warm_up(predictor := mapped.in_memory())
        return predictor

    def _free_retired(self) -> None:
        if self._retired:
            gc.collect()  # A model's recordings refer to it, so only a collection frees it.
            return_freed_pages()


def _warm_up(predictor: Predictor) -> None:
    """Compiles the kernels, and spends all of a CPU's recordings on the smallest batches.

    Left to the traffic, they would take another amount of memory for each model. No large batch is
    scored: beside the requests' own, it would add a second set of buffers to the pool for good.
    """
    settings = predictor.encoder.settings
    unweighted = set(settings.lists) - set(settings.weighted_lists())
    row = dict.fromkeys(settings.input_columns()) | dict.fromkeys(unweighted, "0")
    for rows in range(1, MAX_SHAPES + 1):
        batch = predictor.encoder.encode_rows([row] * rows)
        for _ in range(WARM_UP_CALLS + 1):
            predictor.score(batch)


def _file_stamps(folder: Path) -> dict[Path, tuple[int, int, int]]:
    """Changes whenever a file of this checkpoint, or of this run's checkpoints, does."""
    top = folder if (folder / MANIFEST).exists() else RunFolder(folder).checkpoints
    stamps = {folder: (0, 0, 0)}
    for parent, _, names in os.walk(top):
        for path in (Path(parent, name) for name in names):
            with suppress(FileNotFoundError):  # Training may be pruning it.
                status = path.stat()
                stamps[path] = status.st_ino, status.st_size, status.st_mtime_ns
    return stamps
