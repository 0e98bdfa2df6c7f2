"""Lets other hosts parse some of a log's parts, through the folder that they all can see.

The preparing process takes parts from the front, and its helpers from the back. Whatever a helper
cannot do, for any reason, is parsed again by the preparing process, which alone reports errors.
"""

import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

from dlrm.config import DataConfig
from dlrm.data.encode.parser import Dropped
from dlrm.data.manifest import read_manifest, signature, write_manifest
from dlrm.data.read.files import File, find_files
from dlrm.data.read.source import Source
from dlrm.data.schema.infer import SchemaMismatch
from dlrm.data.store.spill import ParsedBlock, Spill
from dlrm.errors import DlrmError

_POLL_SECONDS = 0.05
_TASK, _ENDED = "task.json", "ended"


class SharedSpill(Spill):
    def offer(self, parts: Sequence[Source], settings: DataConfig) -> None:
        task = {
            "settings": settings.model_dump(mode="json"),
            "hashed": self.hashed,
            "unhashed": self.unhashed,
            "parts": [[_version(file) for file, _ in part.inputs] for part in parts],
        }
        self._shared = self.folder.with_name("shared") / signature(task, time.time_ns())
        self._shared.mkdir(parents=True)
        write_manifest(self._shared / _TASK, task)

    def parsed_elsewhere(self, number: int) -> Iterator[ParsedBlock] | None:
        if _claim(folder := self._shared / str(number)):
            return None
        while not (folder / _ENDED).exists():
            time.sleep(_POLL_SECONDS)
        theirs = Spill(folder, self.settings, self.hashed, self.unhashed, None)
        if not (log := theirs.restore(folder / "part")):
            return None
        pairs = zip(self.dictionaries, theirs.dictionaries, strict=True)
        places = [ours.add(*own.entries()) for ours, own in pairs]

        def renumber(table: int, ids: np.ndarray, out: np.ndarray) -> None:
            out[:] = ids if self.tables[table] in self.hashed else places[table][ids]

        return (
            (columns.renumbered(renumber), hashes, Dropped() if n else log.dropped)
            for n, (columns, hashes) in enumerate(zip(log.blocks(), log.hashes(), strict=True))
        )


@contextmanager
def helping_to_prepare(store: Path) -> Iterator[None]:
    """Meanwhile, a thread parses parts for the process that prepares `store`."""
    done = threading.Event()
    old = set(store.glob(f"shared/*/{_TASK}"))

    def serve() -> None:
        while not done.wait(_POLL_SECONDS):
            # The folder goes when the store is complete, or the files may not be on this host.
            with suppress(OSError, DlrmError):
                for path in set(store.glob(f"shared/*/{_TASK}")) - old:
                    old.add(path)
                    _help(path.parent, read_manifest(path))

    threading.Thread(target=serve, daemon=True).start()
    try:
        yield
    finally:
        done.set()


def _help(shared: Path, task: dict[str, Any]) -> None:
    settings = DataConfig.model_validate(task["settings"])
    files = {file.name: file for file in find_files(settings.train + settings.valid)}
    for number, versions in reversed(list(enumerate(task["parts"]))):
        own = [files[name] for name, *_ in versions if name in files]
        if list(map(_version, own)) == versions and _claim(folder := shared / str(number)):
            try:
                spill = Spill(folder, settings, task["hashed"], task["unhashed"], None)
                needed = [*settings.labels, *settings.input_columns()]
                with suppress(DlrmError, SchemaMismatch):
                    spill.parse_alone(Source.of_files(own, settings, needed, False), _give_up)
            finally:
                (folder / _ENDED).touch()


def _give_up(*_: object) -> None:
    raise SchemaMismatch  # Only the preparing process may reconsider a column.


def _claim(folder: Path) -> bool:
    with suppress(FileExistsError):
        folder.mkdir()
        return True
    return False


def _version(file: File) -> list[Any]:
    """What is the same on every host that mounts the file."""
    return [file.name, file.size, file.changed[0]]
