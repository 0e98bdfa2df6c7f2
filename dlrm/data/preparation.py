"""From raw files to a store: find the roles, parse each file, fit the encoder, encode."""

import fcntl
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from dlrm.config import Config, DataConfig, InputsConfig
from dlrm.data.blocks import Dropped, Source
from dlrm.data.encoder import Encoder
from dlrm.data.fitting import fit_encoder
from dlrm.data.layout import CRITEO_COLUMNS
from dlrm.data.manifest import opening, read_manifest, write_manifest
from dlrm.data.parsing import id_tables
from dlrm.data.parts import DoubtError, Part, file_identity, make_part, signature
from dlrm.data.roles import Roles, find_roles, stated_columns
from dlrm.data.settings import for_retraining, refuse_contradictions
from dlrm.data.sources import find_files, open_file
from dlrm.data.split import Split
from dlrm.data.store import LOCK, MANIFEST, Store, is_store
from dlrm.data.vocabulary import spelling_warning
from dlrm.data.writing import write_rows
from dlrm.errors import DlrmError

_MOST_NOTES = 20


def prepare(config: Config, out: Path, base: Encoder | None = None) -> Store:
    """The store for `config.data`, written into `out` unless it is already there.

    With `base`, its features stay as they are and new ids get rows after the known ones.
    """
    if _names_store(config):
        return _open_given(config, base)
    request = _Request(config, base)
    if request.is_met_in(out):
        return Store.open(out)
    with _claimed(out):
        encoder, content = _Preparation(config, base, request.files).write(out)
        # A run's saved config states the roles that were guessed, and means this same store.
        resolved = config.data.model_copy(update=encoder.roles())
        labelled = resolved.model_copy(update={"label": encoder.label})
        signatures = [request.sign(settings) for settings in (config.data, resolved, labelled)]
        write_manifest(out / MANIFEST, content | {"signatures": signatures})
        shutil.rmtree(out / "parts")
    return Store.open(out)


def is_current(config: Config, out: Path, base: Encoder | None = None) -> bool:
    """Whether `prepare` would only open a store, and write nothing."""
    return _names_store(config) or _Request(config, base).is_met_in(out)


class _Request:
    """All that a store depends on, with the files as they are at this moment."""

    def __init__(self, config: Config, base: Encoder | None) -> None:
        if not config.data.train:
            raise DlrmError("name the rows to train on with --train (data.train)")
        self.config = config
        self.files = find_files(config.data.train), find_files(config.data.valid)
        identities = [[file_identity(path) for path in paths] for paths in self.files]
        inputs = config.inputs.table_rows, config.inputs.dense
        self._facts = [identities, inputs, base and base.digest().hex()]

    def sign(self, settings: DataConfig) -> str:
        seeded = not settings.valid or settings.negative_rate < 1
        keys = settings.model_dump(mode="json", exclude={"train", "valid"})
        return signature(self._facts, keys, seeded and self.config.seed)

    def is_met_in(self, out: Path) -> bool:
        if not (out / MANIFEST).is_file():
            return False
        with opening(out, "store"):
            return self.sign(self.config.data) in read_manifest(out / MANIFEST)["signatures"]


def _names_store(config: Config) -> bool:
    return any(map(is_store, config.data.train + config.data.valid))


def _open_given(config: Config, base: Encoder | None) -> Store:
    data = config.data
    if len(data.train) > 1 or data.valid:
        raise DlrmError(
            "a store holds its own training and validation rows, so it must be the only input: "
            "give it alone as --train, or prepare all the files together"
        )
    store = Store.open(data.train[0])
    refuse_contradictions(store.encoder.settings, data, ["train"], f"the store {store.path}")
    tables, rows = store.encoder.tables, config.inputs.table_rows
    if rows is not None and rows != [table.rows for table in tables]:
        raise DlrmError(f"{store.path} was not prepared with these inputs.table_rows")
    _check_dense(config.inputs, store.encoder.settings)
    if base and not store.encoder.extends(base):
        raise DlrmError(
            f"{store.path} was not prepared from the run in training.init_from, so its rows "
            "mean other ids: train on the raw files, or prepare them with that setting"
        )
    return store


@contextmanager
def _claimed(out: Path) -> Iterator[None]:
    if out.exists() and not is_store(out) and (not out.is_dir() or any(out.iterdir())):
        raise DlrmError(f"{out} exists and is not a store: choose a new or empty folder")
    try:
        out.mkdir(parents=True, exist_ok=True)
        with (out / LOCK).open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            yield
    except BlockingIOError:
        raise DlrmError(f"another job is preparing {out}: wait, or use another folder") from None
    except OSError as error:
        raise DlrmError(f"cannot write the store {out}: {error}") from None


def _check_dense(inputs: InputsConfig, settings: DataConfig) -> None:
    found = len(settings.numeric) + len(settings.timestamps)
    if inputs.dense not in (None, found):
        raise DlrmError(
            f"inputs.dense is {inputs.dense}, but the data has {found} numeric or time columns"
        )


class _Preparation:
    def __init__(
        self, config: Config, base: Encoder | None, files: tuple[list[Path], list[Path]]
    ) -> None:
        self.config, self.base, self.files = config, base, files
        self.settings = for_retraining(base.settings, config.data) if base else config.data
        if config.inputs.table_rows is not None and not base:
            keys = ["hash_rows", "overrides", "timestamp_tables", "numeric_buckets"]
            keys += ["max_ids", "min_count"] if self.settings.cuts_vocabularies() else []
            stated = self.settings.changed(*keys)
            if idle := [key for key in stated if getattr(self.settings, key)]:
                raise DlrmError(f"data.{idle[0]} has no effect beside inputs.table_rows")
            plain = {"numeric_buckets": 0, "timestamp_tables": []}
            self.settings = self.settings.model_copy(update=plain)

    def write(self, out: Path) -> tuple[Encoder, dict[str, Any]]:
        """Writes all but the manifest. An older store there stays whole until the last step."""
        expected = stated_columns(self.settings) if self.settings.label else CRITEO_COLUMNS
        sources = [
            open_file(path, self.settings, expected, not self.base) for path in self.files[0]
        ]
        try:
            roles, hashed, parts = self._parse(sources, out / "parts", whole=False)
        except DoubtError:
            roles, hashed, parts = self._parse(sources, out / "parts", whole=True)
        settings = roles.settings
        needed = [name for name in stated_columns(settings) if name not in settings.ignore]
        valid_parts = [
            make_part(source, settings, hashed, set(), out / "parts")
            for source in (open_file(path, settings, needed) for path in self.files[1])
        ]
        if valid_parts and not any(part.rows for part in valid_parts):
            raise DlrmError(f"{', '.join(settings.valid)} has no rows to validate on")
        split = Split(settings, self.config.seed, parts)
        encoder, fitting_notes = fit_encoder(roles, hashed, split, self.base)
        dropped = Dropped()
        for part in parts + valid_parts:
            dropped.add(part.dropped)
        files = dict(zip(self.files[0] + self.files[1], parts + valid_parts, strict=True))
        notes = _spelling_notes(settings, files) + roles.notes + fitting_notes
        if len(notes) > _MOST_NOTES:
            notes[_MOST_NOTES:] = [f"and {len(notes) - _MOST_NOTES} more notes on columns"]
        (out / MANIFEST).unlink(missing_ok=True)
        for name in "encoder", "train", "valid":
            shutil.rmtree(out / name, ignore_errors=True)
        encoder.save(out / "encoder")
        content = write_rows(out, encoder, split, valid_parts)
        digests = [content[name].pop("digest") for name in ("train", "valid")]
        content["fingerprint"] = signature(digests, encoder.digest().hex())
        return encoder, content | {"notes": notes + dropped.notes() + split.notes()}

    def _parse(
        self, sources: Sequence[Source], work: Path, whole: bool
    ) -> tuple[Roles, dict[str, int], list[Part]]:
        sized = self.config.inputs.table_rows is not None
        if self.base:
            roles = Roles(self.settings)
        else:
            roles = find_roles(self.settings, sources, hashed=sized, whole=whole)
        _check_dense(self.config.inputs, roles.settings)
        hashed = self._hash_sizes(roles.settings)
        doubted = roles.guessed if roles.unverified else set()
        parts = [make_part(source, roles.settings, hashed, doubted, work) for source in sources]
        return roles, hashed, parts

    def _hash_sizes(self, settings: DataConfig) -> dict[str, int]:
        tables, stated = id_tables(settings), self.config.inputs.table_rows
        if self.base:
            if stated not in (None, [table.rows for table in self.base.tables]):
                raise DlrmError("inputs.table_rows differs from the run in training.init_from")
            return {each.name: each.rows for each in self.base.vocabularies.tables if each.hashed}
        if stated is None:
            sizes = {name: settings.for_column(column).hash_rows for name, column in tables.items()}
            return {name: size for name, size in sizes.items() if size}
        if len(stated) != len(tables):
            raise DlrmError(
                f"inputs.table_rows gives {len(stated)} sizes, but the data has {len(tables)} "
                "id columns"
            )
        return dict(zip(tables, stated, strict=True))


def _spelling_notes(settings: DataConfig, files: Mapping[Path, Part]) -> list[str]:
    """Says so if one file holds a column's ids as integers, and another holds them as text."""
    for name in settings.categorical if len(files) > 1 else []:
        ids = {path: part.entries(name).text[:20] for path, part in files.items()}
        for path, own in ids.items():
            if len(own) > 10 and "".join(own.to_pylist()).replace("-", "").isdigit():
                for other, theirs in ids.items():
                    if warning := spelling_warning(name, path.name, other.name, theirs):
                        return warning
                break
    return []
