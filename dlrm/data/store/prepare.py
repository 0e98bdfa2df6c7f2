"""From raw files to a store: infer the schema, parse, split, fit the encoder, encode."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from dlrm.config import Config, DataConfig, InputsConfig
from dlrm.config.data import SIZE_KEYS
from dlrm.data.encode.encoder import Encoder
from dlrm.data.encode.history import History, Overlap, Sketch
from dlrm.data.encode.parser import id_tables
from dlrm.data.encode.vocabulary import Entries
from dlrm.data.manifest import DamagedDataError, read_manifest, signature, write_manifest
from dlrm.data.read.csv_dialect import CRITEO_COLUMNS
from dlrm.data.read.files import File, find_files
from dlrm.data.read.names import brief, fold
from dlrm.data.read.source import Source
from dlrm.data.schema.infer import (
    Inference,
    Schema,
    SchemaMismatch,
    stated_columns,
    with_date_orders,
)
from dlrm.data.schema.settings import (
    for_resuming,
    for_retraining,
    refuse_contradictions,
    signed_keys,
    with_sizes,
)
from dlrm.data.store.fit import Fitted, fit_encoders
from dlrm.data.store.format_1 import rows_learned
from dlrm.data.store.leaks import refuse_leaks
from dlrm.data.store.pretrained import copy_vectors
from dlrm.data.store.sharing import SharedSpill
from dlrm.data.store.spill import Log, Spill, version
from dlrm.data.store.split import Split
from dlrm.data.store.store import (
    ENCODERS,
    LOCK,
    MANIFEST,
    PRETRAINED,
    SPLITS,
    Store,
    is_store,
    seal,
)
from dlrm.data.store.writer import write_rows
from dlrm.durable import locked, remove
from dlrm.errors import DlrmError
from dlrm.notes import log

_MOST_NOTES = 20
_BESIDE_TABLE_ROWS = (*SIZE_KEYS, "max_length", "leak_check", "weights", "vector_length")
"""The overrides that still act where `inputs.table_rows` lays the tables out."""


def prepare(
    config: Config,
    out: Path,
    base: Encoder | None = None,
    resumed: Encoder | None = None,
    shared: bool = False,
) -> Store:
    """The store for `config.data`, written into `out` unless it is already there and whole.

    With `base`, its features stay as they are, and its ids keep their rows. `resumed` is the
    encoder of a run that is to go on: one of format 1 gets the very rows that it had. If `shared`,
    other hosts may be `helping_to_prepare`.
    """
    if _names_store(config):
        return _open_given(config, base)
    preparation = _Preparation(config, base, resumed)
    if preparation.is_done_in(out):
        try:
            return Store.open(out)
        except DamagedDataError as error:
            log.warning("%s: preparing it again", str(error).partition(". Delete")[0])
    with _claimed(out):
        preparation.write(out, SharedSpill if shared else Spill)
    return Store.open(out, verify=False)


def is_current(
    config: Config, out: Path, base: Encoder | None = None, resumed: Encoder | None = None
) -> bool:
    """Whether the store in `out` was prepared from these very files and settings."""
    return _names_store(config) or _Preparation(config, base, resumed).is_done_in(out)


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
    unsized = data.with_overrides(dict.fromkeys(data.overrides, dict.fromkeys(SIZE_KEYS)))
    refuse_contradictions(store.encoder.settings, unsized, ["train"], f"the store {store.path}")
    tables, rows = store.encoder.tables, config.inputs.table_rows
    if rows is not None and rows != [table.rows for table in tables]:
        raise DlrmError(f"{store.path} was not prepared with these inputs.table_rows")
    _check_dense(config.inputs, store.encoder.settings)
    if base and store.base != base.lineage() and not _can_follow(store, base):
        raise DlrmError(
            f"{store.path} was not prepared from the run in training.init_from, which has other "
            "ids or has learned its validation rows: train on the raw files, or prepare them "
            "with that setting"
        )
    store = (store.sized_by(base.settings) if base else store).sized_by(data)
    if base and (sizes := base.settings.table_sizes()) != store.encoder.settings.table_sizes():
        raise DlrmError(f"--init-from keeps each table's dim and collisions, which are {sizes}")
    return store


def _can_follow(store: Store, base: Encoder) -> bool:
    """Whether its rows mean what they do in `base`, which has learned none that it holds out."""
    ours, theirs = store.encoder.history, base.history
    is_learned = ours and theirs and Overlap([theirs.latest, theirs.earlier], ours.latest)
    return store.encoder.extends(base) and not (store.held_out and is_learned)


@contextmanager
def _claimed(out: Path) -> Iterator[None]:
    is_ours = (out / LOCK).exists()
    with suppress(OSError, ValueError, KeyError, TypeError):
        is_ours = bool(read_manifest(out / MANIFEST))
    if out.exists() and not is_ours and (not out.is_dir() or any(out.iterdir())):
        raise DlrmError(f"{out} exists and is not a store: choose a new or empty folder")
    try:
        out.mkdir(parents=True, exist_ok=True)
        with locked(out / LOCK, f"another job is preparing {out}: wait, or use another folder"):
            if not (out / MANIFEST).exists():
                write_manifest(out / MANIFEST, {"unfinished": True})
            yield
    except OSError as error:
        raise DlrmError(f"cannot write the store {out}: {error}") from None


def _check_label_keys(settings: DataConfig) -> None:
    if settings.negative_rate < 1 and not settings.is_one_binary:
        raise DlrmError(
            "data.negative_rate needs one binary label: dropping its negatives would bias any other"
        )
    if settings.positive is not None and settings.regression and not settings.label:
        raise DlrmError("data.positive has no effect on a regression: leave it out")


def _check_dense(inputs: InputsConfig, settings: DataConfig) -> None:
    found = len(settings.number_columns()) + len(settings.timestamps)
    if inputs.dense not in (None, found):
        raise DlrmError(
            f"inputs.dense is {inputs.dense}, but the data has {found} numeric or time columns"
        )


class _Preparation:
    """All that a store depends on, with the files as they are at this moment."""

    def __init__(self, config: Config, base: Encoder | None, resumed: Encoder | None) -> None:
        if not config.data.train:
            raise DlrmError("name the rows to train on with --train (data.train)")
        self.config, self.resumed, self.notes = config, resumed, list[str]()
        self.format_1 = resumed if resumed and not resumed.history else None
        self.base = self.format_1 or base
        self.train, self.valid = find_files(config.data.train), find_files(config.data.valid)
        if self.format_1:
            self.settings = for_resuming(self.format_1.settings, config.data)
        else:
            self.settings = for_retraining(base.settings, config.data) if base else config.data
            self._read_each_file_once()
        _check_label_keys(self.settings)
        # A resumed run needs no file of vectors, and a new day's only those that it names itself.
        self.pretrained = [] if resumed else config.data.pretrained()
        files = [config.data.own(name).vectors or "" for name in self.pretrained]
        self.vectors = find_files(files) if files else []
        if config.inputs.table_rows is not None and not self.base:
            keys = ["hash_rows", "overrides", "timestamp_tables", "numeric_buckets"]
            keys += ["max_ids", "min_count"] if self.settings.cuts_vocabularies() else []
            acting = dict.fromkeys(self.settings.overrides, dict.fromkeys(_BESIDE_TABLE_ROWS))
            rest = self.settings.with_overrides(acting)
            if idle := [key for key in rest.changed(*keys) if getattr(rest, key)]:
                raise DlrmError(f"data.{idle[0]} has no effect beside inputs.table_rows")
            plain = {"numeric_buckets": 0, "timestamp_tables": []}
            self.settings = self.settings.model_copy(update=plain)

    def is_done_in(self, out: Path) -> bool:
        with suppress(OSError, ValueError, KeyError, TypeError):
            return (
                self._signature(self.settings, self.vectors)
                in read_manifest(out / MANIFEST)["signatures"]
            )
        return False

    def write(self, out: Path, new_spill: type[Spill]) -> None:
        """An older store in `out` stays whole until the last step."""
        schema, history, spill, train = self._parse(out / "parts", new_spill)
        if (
            self.resumed and schema.settings.statistics == "auto"
        ):  # Another host may round otherwise.
            chosen = {"statistics": self.resumed.settings.statistics}
            schema = replace(schema, settings=schema.settings.model_copy(update=chosen))
        schema, pretrained = self._with_vectors(schema, staging := out / f"{PRETRAINED}.new")
        settings, valid = schema.settings, None
        if self.valid:
            needed = [name for name in stated_columns(settings) if name not in settings.ignore]
            if not (valid := spill.add(Source.of_files(self.valid, settings, needed, False))).rows:
                raise DlrmError(f"{', '.join(settings.valid)} has no rows to validate on")
            train.dropped.add(valid.dropped)
        if self.base and not self.base.history and not self.format_1:
            history = history._replace(latest=self._learned_in_format_1(spill, train))
        split = Split(settings, self.config.seed, train, valid, None if self.format_1 else history)
        if not self.base:
            refuse_leaks(schema, spill, split)
        encoder, final_encoder, notes, _ = fitted = (
            Fitted(self.format_1, None, [])
            if self.format_1
            else fit_encoders(
                schema, spill, split, self.base, history, pretrained, bool(self.resumed)
            )
        )
        if len(notes := [*schema.notes, *notes]) > _MOST_NOTES:
            notes[_MOST_NOTES:] = [f"and {len(notes) - _MOST_NOTES} more notes on columns"]
        write_manifest(out / MANIFEST, {"unfinished": True})
        for name in (*SPLITS, *ENCODERS, PRETRAINED):
            remove(out / name)
        if self.vectors:
            staging.rename(out / PRETRAINED)
        for name, each in zip(ENCODERS, filter(None, [encoder, final_encoder]), strict=False):
            each.save(out / name)
        content = write_rows(out, fitted, spill, split)
        notes += train.dropped.notes() + split.notes(content["valid"]["arrays"]["labels"][1][0])
        # A run's saved config states the roles that were guessed, and means this same store.
        resolved = with_sizes(self.settings, encoder.settings).model_copy(update=encoder.roles())
        labels = encoder.settings.model_dump(include={"label", "regression"})
        labelled = resolved.model_copy(update=labels)
        forms, vectors = (
            (self.settings, resolved, labelled),
            [self.vectors] + [[]] * bool(self.vectors),
        )
        signatures = [self._signature(form, files) for files in vectors for form in forms]
        content |= {"notes": self.notes + notes, "base": self.base and self.base.lineage()}
        seal(out, encoder, content | {"signatures": signatures})
        remove(out / "parts")
        shutil.rmtree(out / "shared", ignore_errors=True)  # A helper may still be writing.

    def _with_vectors(self, schema: Schema, folder: Path) -> tuple[Schema, dict[str, Entries]]:
        """The schema with each pretrained table's form, and the ids that must have rows."""
        remove(folder)
        settings, ids = schema.settings, {}
        for name in settings.pretrained():
            if self.resumed and name in self.resumed.settings.pretrained():
                ids[name] = self.resumed.vocabularies.entries(self.resumed.id_columns[name])
                found = self.resumed.settings.own(name)
            elif fold(name) in map(fold, self.pretrained):
                folder.mkdir(exist_ok=True)
                ids[name], found = copy_vectors(name, settings, folder)
            else:
                continue
            settings = settings.with_overrides({name: found.model_dump(include={"dim", "scale"})})
        return replace(schema, settings=settings), ids

    def _learned_in_format_1(self, spill: Spill, log: Log) -> Sketch:
        folder = Path(self.config.training.init_from or "", "store")
        if is_store(folder):
            return rows_learned(Store.open(folder), spill, log)
        self.notes.append(f"warning: without {folder}, rows that it learned may be validated on")
        return Sketch()

    def _signature(self, settings: DataConfig, vectors: list[File]) -> str:
        files = [list(map(version, each)) for each in (self.train, self.valid + vectors)]
        inputs, base = self.config.inputs, self.base and self.base.lineage()
        seed = (not settings.valid or settings.negative_rate < 1) and self.config.seed
        return signature(files, inputs.table_rows, inputs.dense, base, signed_keys(settings), seed)

    def _read_each_file_once(self) -> None:
        """However many patterns and links lead to it. One that validates does not also train."""
        first: dict[object, File] = {}
        for file in self.valid + self.train:
            first.setdefault(file.identity, file)
        validating = {file.identity for file in self.valid}
        withheld = [file.name for file in self.train if file.identity in validating]
        twice = [
            f.name for f in self.train if first[f.identity] is not f and f.name not in withheld
        ]
        self.train, self.valid = (
            [file for file in files if first[file.identity] is file]
            for files in (self.train, self.valid)
        )
        if not self.train:
            raise DlrmError(
                f"{brief(withheld)} cannot both train and validate: leave --valid out, and a share "
                "of its rows is held out"
            )
        if withheld:
            count = len(self.train)
            self.notes.append(
                f"training on {count:,} file(s), without the validation file {brief(withheld)}"
            )
        self.notes += [f"named twice or through a link, and read once: {brief(twice)}"] * bool(
            twice
        )

    def _parse(self, folder: Path, new_spill: type[Spill]) -> tuple[Schema, History, Spill, Log]:
        settings, base = self.settings, self.base
        named = [*stated_columns(settings), *settings.features]
        expected = named if settings.labels else CRITEO_COLUMNS
        source = Source.of_files(self.train, settings, expected, guessing=not base)
        all_hashed = self.config.inputs.table_rows is not None
        resumed = self.resumed.settings if self.resumed else None
        inference = None if base else Inference(settings, source, all_hashed, resumed)
        while True:
            schema = inference.schema() if inference else Schema(with_date_orders(settings, source))
            _check_dense(self.config.inputs, schema.settings)
            history = (base and base.history) or History(schema.unhashed)
            spill = new_spill(
                folder, schema.settings, self._hash_sizes(schema), history.unhashed, base
            )
            with suppress(SchemaMismatch):
                return (
                    schema,
                    history,
                    spill,
                    spill.add(source, inference.reconsider if inference else None),
                )

    def _hash_sizes(self, schema: Schema) -> dict[str, int]:
        settings = schema.settings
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
