"""One checkpoint: a folder with all that it takes to score, or to go on training."""

import json
import os
import zlib
from collections.abc import Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path
from typing import Any, Protocol

import torch
from pydantic import BaseModel

from dlrm.checkpoint import crc, migrations
from dlrm.checkpoint.tensor_file import DamagedError, TensorFile, Value, blocks, header, raw
from dlrm.config import Config, dump_config
from dlrm.data import Encoder
from dlrm.durable import checksum, staged, write_text
from dlrm.errors import DlrmError
from dlrm.formats import FORMAT, check_format

MANIFEST = "checkpoint.json"
SCORING_PARTS, ALL_PARTS = ("weights",), ("weights", "optimizer")
_OPTIMIZER = "optimizer.safetensors"


class NotFiniteError(DlrmError):
    """The value that it names holds an infinity or a NaN, and so was not saved."""


class Progress(BaseModel):
    """Where a run stands. Every random draw follows from this and the seed."""

    step: int = 0
    epoch: int = 0
    rows: int = 0
    """Rows consumed in this epoch."""
    best_step: int | None = None
    best: dict[str, Any] = {}
    """The validation metrics at `best_step`. With several labels, by label."""
    validated_step: int | None = None
    plateau_loss: float | None = None
    """The log loss that early stopping wants beaten."""
    stale_validations: int = 0
    awaits_final: bool = False
    """Whether the run is to end by learning its held-out rows."""

    @property
    def chosen_step(self) -> int:
        """The checkpoint that validated best, or else the newest."""
        return self.step if self.best_step is None else self.best_step


class _Manifest(BaseModel):
    format: int = FORMAT
    progress: Progress
    data_fingerprint: str
    logit_shift: float = 0.0
    files: dict[str, tuple[int, int]]
    """Each file's size and CRC-32."""


def _checksum(fields: Mapping[str, Any]) -> int:
    return zlib.crc32(json.dumps(fields, sort_keys=True).encode())


class Checkpoint:
    def __init__(self, path: Path) -> None:
        """Opens a checkpoint, checking its files' sizes but not reading them."""
        self.path = path
        try:
            fields = json.loads((path / MANIFEST).read_bytes())
            check_format(fields["format"], path)
            manifest = _Manifest.model_validate(fields)
        except (FileNotFoundError, ValueError, KeyError, TypeError) as error:
            raise self._damaged(f"{MANIFEST} is missing or unreadable") from error
        if fields.pop("crc", None) != _checksum(fields):
            raise self._damaged(f"{MANIFEST} fails its checksum")
        self.progress, self.data_fingerprint = manifest.progress, manifest.data_fingerprint
        self.logit_shift, self._manifest, self._files = (
            manifest.logit_shift,
            manifest,
            manifest.files,
        )
        for name, (size, _) in self._files.items():
            # Scoring needs no optimizer state, so people may leave it behind.
            if name != _OPTIMIZER and _size(path / name) != size:
                raise self._damaged(f"{name} is missing or has the wrong size")

    def verify(self, parts: Collection[str] = ALL_PARTS) -> None:
        """Compares the checksums of the config, the encoder and these parts' tensor files."""
        skipped = [f"{part}.safetensors" for part in ALL_PARTS if part not in parts]
        names = [name for name in self._files if name not in skipped]

        def is_whole(name: str) -> bool:
            return (self.path / name).is_file() and checksum(self.path / name) == self._files[name]

        with ThreadPoolExecutor() as pool:
            for name, whole in zip(names, pool.map(is_whole, names), strict=True):
                if not whole:
                    raise self._damaged(f"{name} is missing or fails its checksum")

    def config(self) -> Config:
        return migrations.load_saved_config(self.path / "config.yaml")

    def encoder(self) -> Encoder:
        return Encoder.load(self.path / "encoder")

    def tensors(self, part: str) -> TensorFile:
        """The `weights` or the `optimizer` state."""
        path, version = self.path / f"{part}.safetensors", self._manifest.format
        return TensorFile(path, lambda name: migrations.tensor_name(name, part, version))

    def restore(self, parts: Mapping[str, Mapping[str, Value]]) -> None:
        for part, values in parts.items():
            file = self.tensors(part)
            file.check(values)
            for name, value in values.items():
                file.read_into(name, value)

    def amend(self, progress: Progress) -> None:
        """Replaces the saved progress, for example after these weights have been validated."""
        _write_manifest(self.path, self._manifest.model_copy(update={"progress": progress}))

    def _damaged(self, reason: str) -> DamagedError:
        return DamagedError(f"checkpoint {self.path} is damaged: {reason}")


class Ranks(Protocol):
    """The processes that write a checkpoint together."""

    rank: int

    def all_gather(self, value: Any) -> list[Any]: ...

    def heartbeat(self) -> AbstractContextManager[None]: ...


def write_checkpoint(
    ranks: Ranks,
    path: Path,
    config: Config,
    encoder: Encoder,
    parts: Mapping[str, Mapping[str, Value]],
    progress: Progress,
    data_fingerprint: str,
    logit_shift: float = 0.0,
) -> None:
    """Writes the folder whole or not at all. Weights that are not finite are refused.

    A collective. Every rank writes a part of each sharded value, and rank 0 all the rest.
    """
    parts = {f"{part}.safetensors": values for part, values in parts.items()}
    with ExitStack() as staging:
        folder, files = path, {}
        with ranks.heartbeat():
            if ranks.rank == 0:
                folder = staging.enter_context(staged(path))
                files = _write_settings(folder, config, encoder)
                for name, values in parts.items():
                    (folder / name).write_bytes(header(values))
        folder = path.with_name(ranks.all_gather(folder.name)[0])
        with ranks.heartbeat():
            mine = {name: _write_blocks(folder / name, parts[name], ranks.rank) for name in parts}
        written = ranks.all_gather(mine)
        with ranks.heartbeat():
            if ranks.rank == 0:
                for name, values in parts.items():
                    files[name] = _joined(header(values), [b for w in written for b in w[name]])
                manifest = _Manifest(
                    progress=progress,
                    data_fingerprint=data_fingerprint,
                    logit_shift=logit_shift,
                    files=files,
                )
                _write_manifest(folder, manifest)
                staging.close()


def _write_settings(folder: Path, config: Config, encoder: Encoder) -> dict[str, tuple[int, int]]:
    folder.mkdir(parents=True)
    (folder / "config.yaml").write_text(dump_config(config), encoding="utf-8")
    encoder.save(folder / "encoder")
    files = (file for file in sorted(folder.rglob("*")) if file.is_file())
    return {file.relative_to(folder).as_posix(): checksum(file) for file in files}


def _write_manifest(folder: Path, manifest: _Manifest) -> None:
    fields = manifest.model_dump(mode="json")
    write_text(folder / MANIFEST, json.dumps(fields | {"crc": _checksum(fields)}, indent=2) + "\n")


def _write_blocks(path: Path, values: Mapping[str, Value], rank: int) -> list[tuple[int, int, int]]:
    """Writes this rank's blocks, and returns each one's offset, size and CRC-32."""
    is_shared = any(value.holders > 1 for value in values.values())
    if rank and not is_shared:
        return []
    # Blocks share pages, and an NFS client that caches its writes may write back whole ones.
    descriptor = os.open(path, os.O_WRONLY | os.O_DSYNC * is_shared)
    start, written = len(header(values)), []
    with os.fdopen(descriptor, "wb") as file, ThreadPoolExecutor(1) as checksummer:
        for name, offset, block in blocks(values, rank):
            extremes = torch.stack(block.aminmax())
            if (~extremes.isfinite() if values[name].trained else extremes.isnan()).any():
                raise NotFiniteError(name)
            data = raw(block)
            block_crc = checksummer.submit(zlib.crc32, data)
            file.seek(start + offset)
            file.write(data)
            written.append((offset, len(data), block_crc.result()))
    return written


def _joined(start: bytes, written: list[tuple[int, int, int]]) -> tuple[int, int]:
    """The size and CRC-32 of a file, from its header and all ranks' blocks."""
    size, total = len(start), zlib.crc32(start)
    for _, block_size, block_crc in sorted(written):
        size, total = size + block_size, crc.combine(total, block_crc, block_size)
    return size, total


def _size(path: Path) -> int | None:
    return path.stat().st_size if path.is_file() else None
