"""The store: an encoder, and the rows that it encoded as flat memory-mapped files."""

import hashlib
import mmap
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from dlrm.config import DataConfig
from dlrm.data.encode.encoder import Encoder
from dlrm.data.encode.rows import Rows
from dlrm.data.encode.vocabulary import RESERVED_ROWS
from dlrm.data.manifest import opening, read_manifest, signature, write_manifest
from dlrm.data.store.pretrained import read_vectors, vectors_path
from dlrm.data.store.samples import Samples
from dlrm.durable import checksum
from dlrm.errors import DlrmError
from dlrm.formats import FORMAT
from dlrm.tasks import Task

MANIFEST, LOCK = "store.json", "store.lock"
SPLITS, ENCODERS = ("train", "valid", "held_out"), ("encoder", "final_encoder")
PRETRAINED = "pretrained"
"""The folder of the vectors that tables start from."""


def is_store(path: str | Path) -> bool:
    """Whether `prepare` made this folder. It may not have finished."""
    return (Path(path) / MANIFEST).is_file() or (Path(path) / LOCK).is_file()


@dataclass(frozen=True)
class Store:
    path: Path
    encoder: Encoder
    train: Samples
    valid: Samples
    fingerprint: str
    """Of the encoded rows and the fitted encoder: the same data gives the same one anywhere."""
    notes: list[str]
    held_out: Samples | None
    final_encoder: Encoder
    """It also knows the ids of the `held_out` rows, which it encoded."""
    base: str | None
    """The lineage of the encoder that it was prepared from."""

    @property
    def tasks(self) -> tuple[Task, ...]:
        """The encoder's, each with its label's mean."""
        if self.encoder.settings.is_one_binary:
            return (self.encoder.tasks[0]._replace(mean=self.train.click_rate),)
        return self.encoder.tasks

    def pretrained_rows(self) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
        """A table's name, some of its rows, and the float32 values that a file gave them.

        A run that already has its weights needs no file, and then its store has none.
        """
        for name, path in self._vector_files().items():
            own, table = self.encoder.settings.own(name), self.encoder.id_columns[name]
            assert own.dim
            if own.freeze:
                yield name, np.arange(RESERVED_ROWS), np.zeros((RESERVED_ROWS, own.dim), np.float32)
            for keys, vectors in read_vectors(path, own.dim):
                yield name, self.encoder.vocabularies.rows(keys[None], table)[0], vectors

    @property
    def lacks_vectors(self) -> bool:
        """Whether a run from scratch would lack any. A later day's file may have only new ids."""
        files = 0 if self.base else len(self._vector_files())
        return files < len(self.encoder.settings.pretrained())

    def _vector_files(self) -> dict[str, Path]:
        settings, folder = self.encoder.settings, self.path / PRETRAINED
        paths = {name: vectors_path(folder, settings, name) for name in settings.pretrained()}
        return {name: path for name, path in paths.items() if path.exists()}

    def sized_by(self, settings: DataConfig) -> "Store":
        """With the widths and collisions that `settings` state, which no stored row depends on."""
        encoder, final = (each.sized_by(settings) for each in (self.encoder, self.final_encoder))
        return replace(self, encoder=encoder, final_encoder=final)

    @classmethod
    def open(cls, path: str | Path, verify: bool = True) -> "Store":
        """Only one who knows that the store was just written or verified need not `verify`."""
        path = Path(path)
        if not is_store(path):
            raise DlrmError(f"{path} is not a store")
        with opening(path, "store"):
            content = read_manifest(path / MANIFEST) if (path / MANIFEST).exists() else {}
            if content.get("unfinished", not content):
                raise DlrmError(f"{path} is an unfinished store: run prepare again")
            if verify:
                _verify(path, content)
            encoders = [
                Encoder.load(path / name) for name in ENCODERS[: 1 + ("held_out" in content)]
            ]
            rows = {n: _map(path / n, content[n], encoders[0]) for n in SPLITS if n in content}
            facts = content["fingerprint"], content["notes"], rows.get("held_out"), encoders[-1]
            return cls(path, encoders[0], rows["train"], rows["valid"], *facts, content.get("base"))


def seal(path: Path, encoder: Encoder, content: dict[str, Any]) -> None:
    """Writes the manifest, which makes the store complete."""
    content = {"format_version": FORMAT, **content, "fingerprint": _fingerprint(content, encoder)}
    write_manifest(path / MANIFEST, content | {"checksum": _checksum(path, content)})


def rows_digest(arrays: Mapping[str, bytes]) -> str:
    """From the SHA-256 of each array's file. Those of format 1 count even where they are absent."""
    every = {name: hashlib.sha256().digest() for name in Rows._fields[:6]} | dict(arrays)
    return hashlib.sha256(b"".join(every.values())).hexdigest()


def _fingerprint(content: Mapping[str, Any], encoder: Encoder) -> str:
    return signature([content[name]["digest"] for name in SPLITS[:2]], encoder.digest().hex())


def _checksum(path: Path, content: Mapping[str, Any]) -> str:
    files = sorted(file for name in (*ENCODERS, PRETRAINED) for file in (path / name).glob("*.*"))
    return signature(content, [checksum(file) for file in files if file.name[0] != "."])


def _verify(path: Path, content: dict[str, Any]) -> None:
    def file_digest(split: str, array: str) -> bytes:
        with (path / split / f"{array}.bin").open("rb") as file:
            return hashlib.file_digest(file, "sha256").digest()

    # Format 1 has only its fingerprint, which covers the rows and the vocabularies' keys.
    stated = (
        content.pop("checksum", None) if content["format_version"] == 1 else content.pop("checksum")
    )
    if stated not in (None, _checksum(path, content)):
        raise ValueError(f"{MANIFEST} or an encoder fails its checksum")
    with ThreadPoolExecutor() as pool:
        for split in (name for name in SPLITS if name in content):
            names = list(content[split]["arrays"])
            files = pool.map(file_digest, [split] * len(names), names)
            digest = rows_digest(dict(zip(names, files, strict=True)))
            if content[split].setdefault("digest", digest) != digest:
                raise ValueError(f"the rows in {split}/ fail their checksum")
    if _fingerprint(content, Encoder.load(path / "encoder")) != content["fingerprint"]:
        raise ValueError("its rows fail their checksum")


def _map(folder: Path, content: Mapping[str, Any], encoder: Encoder) -> Samples:
    arrays: dict[str, np.ndarray] = {}
    for name, (dtype, shape) in content["arrays"].items():
        path = folder / f"{name}.bin"
        if path.stat().st_size != np.prod(shape) * np.dtype(dtype).itemsize:
            raise ValueError(f"{path} has the wrong size")
        with path.open("rb") as file:
            mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if all(shape) else None
        arrays[name] = np.ndarray(shape, dtype, mapped)
    count, bags = len(arrays["labels"]), arrays.get("lengths", arrays["ids"])
    if (arrays["dense"].shape, bags.shape) != (
        (count, len(encoder.scales)),
        (count, len(encoder.tables)),
    ):
        raise ValueError(f"the arrays in {folder} do not have the encoder's shape")
    return Samples(Rows.of(arrays), content["clicks"])
