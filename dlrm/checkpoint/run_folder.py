"""The folder that a run lives in: who may write it, and which checkpoints it keeps."""

import json
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from dlrm.checkpoint.snapshot import ALL_PARTS, MANIFEST, SCORING_PARTS, Checkpoint, Progress
from dlrm.checkpoint.tensor_file import DamagedError
from dlrm.config import Config, dump_config
from dlrm.durable import PARTIAL_SUFFIX, discard, locked, remove, write_text
from dlrm.errors import DlrmError
from dlrm.formats import FORMAT, check_format
from dlrm.notes import log

_MARKER, _LOCK = "run.json", ".run.lock"


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self.store = self.path / "store"
        self.checkpoints = self.path / "checkpoints"

    def best(self, verify: Collection[str] | None = SCORING_PARTS) -> Checkpoint:
        """The checkpoint that scores: the final one, or else the one that validated best, or else
        the newest. A checkpoint gives itself.

        `verify` names the parts to check, beside the config and the encoder. None checks sizes.
        """
        if (self.path / MANIFEST).exists():
            return _opened(self.path, verify)
        self._check_is_run()
        if (newest := self.newest(verify=None)) and self.final_path(newest.progress).exists():
            try:
                return _opened(self.final_path(newest.progress), verify)
            except DamagedError as error:
                raise DamagedError(f"{error}. Rerun {self.path}/config.yaml to remake it") from None
        newest = self.newest(verify, only_if_best=True)
        if newest is None:
            raise DlrmError(f"{self.path} has no checkpoint yet")
        if newest.progress.awaits_final:
            log.warning("%s has not finished, so its model lacks the held-out rows", self.path)
        if _is_best(newest):
            return newest
        try:
            return _opened(self.checkpoint_path(newest.progress.best_step or 0), verify)
        except DamagedError as error:
            raise DamagedError(f"{error}. To use the newest instead, name {newest.path}") from None

    def forget_damaged_best(self, newest: Checkpoint) -> None:
        """Stops naming a damaged checkpoint as the best, so that the run ends with a usable one."""
        progress = newest.progress
        try:
            if (final := self.final_path(progress)).exists():
                _opened(final, ALL_PARTS)
        except DamagedError as error:
            log.warning("%s; it will be made again", error)
            discard(final)
        if _is_best(newest):
            return
        try:
            _opened(self.checkpoint_path(progress.best_step or 0), ALL_PARTS)
        except DamagedError as error:
            log.warning("%s; it no longer counts as the best", error)
            newest.amend(progress.model_copy(update={"best_step": None, "best": {}}))

    def newest(
        self, verify: Collection[str] | None = ALL_PARTS, only_if_best: bool = False
    ) -> Checkpoint | None:
        """The newest checkpoint that is whole. Damaged ones are reported and passed over.

        With `only_if_best`, one that merely names an earlier best is not read beyond that.
        """
        paths = self._checkpoint_paths()
        for path in reversed(paths):
            try:
                unread = only_if_best and not _is_best(Checkpoint(path))
                return _opened(path, None if unread else verify)
            except DamagedError as error:
                if path == paths[0]:
                    raise DamagedError(f"{error}, and there is no earlier one") from None
                log.warning("%s; using the one before it", error)
        return None

    def checkpoint_path(self, step: int) -> Path:
        return self.checkpoints / f"step-{step:09}"

    def final_path(self, progress: Progress) -> Path:
        """Where the chosen checkpoint goes once it has learned the held-out rows."""
        return self.checkpoints / f"final-{progress.chosen_step:09}"

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Makes the folder a run if it is new or empty, and keeps other jobs out of it."""
        if self.path.exists() and not self._is_empty():
            self._check_is_run(", and is not empty: choose another --out")
        self.path.mkdir(parents=True, exist_ok=True)
        with locked(self.path / _LOCK, f"another job is running in {self.path}"):
            if not (self.path / _MARKER).exists():
                self._write_marker()
            yield

    def begin(self, config: Config, step: int) -> None:
        """Saves the config, removes partial files, and renames damaged checkpoints after `step`."""
        self.checkpoints.mkdir(exist_ok=True)
        for folder in self.path, self.checkpoints:
            for partial in folder.glob(f".*{PARTIAL_SUFFIX}"):
                remove(partial)
        for path in [*self._checkpoint_paths(), *self.checkpoints.glob("final-*")]:
            if int(path.name[-9:]) > step:
                aside = path.with_name(f"damaged-{path.name}")
                remove(aside)
                path.rename(aside)
        self._write_marker()
        write_text(self.path / "config.yaml", dump_config(config))

    def prune(self, keep: int) -> None:
        """Removes all but the newest checkpoints, and those that they name as the best."""
        paths = self._checkpoint_paths()
        kept = set(paths[-keep:])
        for path in paths[-keep:]:
            try:
                best_step = Checkpoint(path).progress.best_step
            except DamagedError as error:
                log.warning("%s", error)
                continue
            if best_step is not None:
                kept.add(self.checkpoint_path(best_step))
        for path in [*set(paths) - kept, *sorted(self.checkpoints.glob("final-*"))[:-1]]:
            discard(path)

    def _write_marker(self) -> None:
        write_text(self.path / _MARKER, json.dumps({"format": FORMAT}) + "\n")

    def _checkpoint_paths(self) -> list[Path]:
        return sorted(self.checkpoints.glob("step-" + "[0-9]" * 9))

    def _is_empty(self) -> bool:
        """Apart from what a job leaves when it is killed while claiming the folder."""
        ours = (_LOCK, f".{_MARKER}.")
        return self.path.is_dir() and all(p.name.startswith(ours) for p in self.path.iterdir())

    def _check_is_run(self, advice: str = "") -> None:
        try:
            version = int(json.loads((self.path / _MARKER).read_bytes())["format"])
        except (FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError):
            problem = "is not a run folder" if self.path.exists() else "does not exist"
            raise DlrmError(f"{self.path} {problem}{advice}") from None
        check_format(version, self.path)


def _is_best(checkpoint: Checkpoint) -> bool:
    return checkpoint.progress.best_step in (None, checkpoint.progress.step)


def _opened(path: Path, verify: Collection[str] | None) -> Checkpoint:
    checkpoint = Checkpoint(path)
    if verify is not None:
        checkpoint.verify(verify)
    return checkpoint
