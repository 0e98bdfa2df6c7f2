"""One checkpoint: a folder with all that it takes to score, or to go on training."""

import json
import zlib
from collections.abc import Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from pydantic import BaseModel

from dlrm.checkpoint import migrations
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
    best: dict[str, float | int | None] = {}
    """The validation metrics at `best_step`."""
    validated_step: int | None = None
    plateau_loss: float | None = None
    """The log loss that early stopping wants beaten."""
    stale_validations: int = 0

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


def write_checkpoint(
    path: Path,
    config: Config,
    encoder: Encoder,
    parts: Mapping[str, Mapping[str, Value]],
    progress: Progress,
    data_fingerprint: str,
    logit_shift: float = 0.0,
) -> None:
    """Writes the folder whole or not at all. Weights that are not finite are refused."""
    with staged(path) as folder:
        folder.mkdir(parents=True)
        (folder / "config.yaml").write_text(dump_config(config), encoding="utf-8")
        encoder.save(folder / "encoder")
        files = {
            file.relative_to(folder).as_posix(): checksum(file)
            for file in sorted(folder.rglob("*"))
            if file.is_file()
        }
        for part, values in parts.items():
            name = f"{part}.safetensors"
            files[name] = _write_tensors(folder / name, values)
        manifest = _Manifest(
            progress=progress,
            data_fingerprint=data_fingerprint,
            logit_shift=logit_shift,
            files=files,
        )
        _write_manifest(folder, manifest)


def assist_checkpoint(parts: Mapping[str, Mapping[str, Value]]) -> None:
    """Joins the collectives in which the writing rank reads sharded values."""
    for values in parts.values():
        for _ in blocks(values):
            pass


def _write_manifest(folder: Path, manifest: _Manifest) -> None:
    fields = manifest.model_dump(mode="json")
    write_text(folder / MANIFEST, json.dumps(fields | {"crc": _checksum(fields)}, indent=2) + "\n")


def _write_tensors(path: Path, values: Mapping[str, Value]) -> tuple[int, int]:
    with path.open("wb") as file, ThreadPoolExecutor(1) as checksummer:
        start = header(values)
        file.write(start)
        crc = zlib.crc32(start)
        for name, block in blocks(values):
            extremes = torch.stack(block.aminmax())
            if (~extremes.isfinite() if values[name].trained else extremes.isnan()).any():
                raise NotFiniteError(name)
            data = raw(block)
            next_crc = checksummer.submit(zlib.crc32, data, crc)
            file.write(data)
            crc = next_crc.result()
        return file.tell(), crc


def _size(path: Path) -> int | None:
    return path.stat().st_size if path.is_file() else None
