"""Gives each column its role and its way of being read: as stated, or as a sample suggests."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from dlrm.config.data import MAX_VECTOR_LENGTH, ROLES, DataConfig
from dlrm.data.read.block import Block
from dlrm.data.read.csv_dialect import CRITEO_CATEGORICAL, CRITEO_COLUMNS, CRITEO_NUMERIC
from dlrm.data.read.names import brief, fold
from dlrm.data.read.source import Source
from dlrm.data.schema import column_parsers as cells
from dlrm.data.schema.guess import WEIGHTS_ADVICE, Guess, Sample, role_of_nested, usual_length
from dlrm.data.schema.number_lists import is_weighted_list, without_weights
from dlrm.data.schema.padding import find_padding
from dlrm.data.schema.times import find_date_order
from dlrm.errors import DlrmError

FEWEST_DISTINCT = 20
"""Among fewer rows than this, a different value in each may be chance."""
ALL_DIFFERENT = "is left out: it has a different value in each row"
_SAMPLE_ROWS, _SAMPLE_CELLS, _LEAST_VALUES = 50_000, 2_000_000, 20
_PANDAS_INDEX = re.compile(r"__index_level_\d+__|Unnamed: 0(\.\d+)*")
_ROLES_OF_KEYS = {
    "numeric_transform": ("numeric", "timestamps", "vector_columns", "weighted lists"),
    "numeric_buckets": ("numeric", "timestamps"),
    "missing": ("numeric", "timestamps", "sequences"),
    "duration_unit": ("numeric",),
    "time_format": ("timestamps",),
    "list_separator": ("lists", "sequences"),
    "max_length": ("sequences",),
    "leak_check": ("sequences",),
    "vector_length": ("vector_columns",),
    "weights": ("lists",),
} | dict.fromkeys(("dim", "collisions", "vectors", "freeze", "scale"), ("categorical", "lists"))
_ID_ROLES, _ALL_ROLES = ("categorical", "lists", "timestamps"), (*ROLES, "sequences")


@dataclass(frozen=True)
class Schema:
    settings: DataConfig
    """With every column in a role, in the input's order and spelling."""
    guessed: frozenset[str] = frozenset()
    notes: Sequence[str] = ()
    unhashed: Sequence[str] = ()
    """The columns that cannot tell a row: in the sample, one value fills them, or no id recurs."""

    def suspects(self) -> list[str]:
        """The columns that may give the label away unnoticed."""
        settings = self.settings
        sequences = {n for n in settings.sequences if settings.own(n).leak_check is not False}
        return [name for name in settings.feature_columns() if name in self.guessed | sequences]


class SchemaMismatch(Exception):
    """Later rows do not look like the sample. The inference has taken them in by now."""


def stated_columns(settings: DataConfig) -> list[str]:
    named = [*settings.labels, settings.weight, *settings.input_columns(), *settings.ignore]
    return [name for name in named if name is not None]


class Inference:
    def __init__(
        self, settings: DataConfig, source: Source, all_hashed: bool, resumed: DataConfig | None
    ) -> None:
        """`resumed` are the settings that were found for a run that is to go on."""
        self._source, self._all_hashed, self._resumed = source, all_hashed, resumed
        self._settings = settings = _with_stated_roles(settings, source)
        self._roles = {name: role for role in _ALL_ROLES for name in getattr(settings, role)}
        stated = set(stated_columns(settings))
        self._guessed = frozenset(source.columns) - stated
        examined = {*self._guessed, *settings.feature_columns()} - {*settings.categorical}
        sampled = [name for name in source.columns if name in examined]
        self._samples, self._sampled_rows = _sample(source, sampled)
        self._found = {name: self._examine(name, self._samples[name]) for name in sampled}

    def schema(self) -> Schema:
        roles = self._roles | {name: found.guess.role for name, found in self._found.items()}
        settings = self._settings.model_copy(
            update={
                role: [n for n in self._source.columns if roles.get(n) == role] for role in ROLES
            }
        )
        _check_sequences(settings)
        settings = settings.with_overrides({n: found.reading for n, found in self._found.items()})
        check_overrides(settings)
        notes = [f"{n} {found.guess.note}" for n, found in self._found.items() if found.guess.note]
        notes += self._source.notes(settings.input_columns())
        different = [name for name, found in self._found.items() if found.all_different]
        different += _constant_columns(self._source, settings.feature_columns())
        return Schema(with_date_orders(settings, self._source), self._guessed, notes, different)

    def reconsider(self, name: str, block: Block) -> None:
        """Raises SchemaMismatch if a block's surprising cells change what a column is taken for."""
        last = block.chunks[-1]
        if name not in self._found or last.first < self._sampled_rows[last.file.name]:
            return
        sample = _joined(self._samples[name], block.table[name])
        before, found = self._found[name], self._examine(name, sample)
        if (found.guess.role, found.reading) != (before.guess.role, before.reading):
            self._samples[name], self._found[name] = sample, found
            raise SchemaMismatch

    def _examine(self, name: str, values: pa.Array) -> "_Found":
        stated = Guess(self._roles[name]) if name in self._roles else None
        found = self._examine_as(stated, name, values)
        # A run from before vectors and weights were read goes on without them.
        if self._resumed and not stated and found.reading.keys() & {"vector_length", "weights"}:
            found = self._examine_as(Guess(_role_of(name, self._resumed)), name, values)
        return found

    def _examine_as(self, stated: Guess | None, name: str, values: pa.Array) -> "_Found":
        own = self._settings.own(name)
        stated = stated or (Guess("lists") if own.weights else None)
        if pa.types.is_nested(values.type):
            found = _Found(stated or role_of_nested(values))
            if found.guess.role == "lists" and is_weighted_list(values) and not own.weights:
                found.reading = {"weights": ":"}
        elif stated and stated.role == "vector_columns":
            found = _Found(stated)
        else:
            plain = without_weights(values, own.weights_mark) if own.weights_mark else values
            found = self._examine_text(stated, name, plain)
        if found.guess.role == "vector_columns":
            found.reading = {"vector_length": own.vector_length or self._length(name, values)}
        if found.guess.role == "sequences" and own.missing is None:
            mark = found.reading.get("list_separator") or own.list_separator
            either = self._settings.list_separator
            if pad := find_padding(values, (mark or either, either), self._settings):
                found.guess = Guess("sequences", f"is padded with {pad!r}, which is left out")
                found.reading = {**found.reading, "missing": [pad]}
        return found

    def _length(self, name: str, vectors: pa.Array) -> int:
        if not 0 < (length := usual_length(vectors)[0]) <= MAX_VECTOR_LENGTH:
            raise DlrmError(
                f"{self._source.name}, column {name!r}: a vector takes 1 to "
                f"{MAX_VECTOR_LENGTH:,} numbers, not {length:,}"
            )
        return length

    def _examine_text(self, stated: Guess | None, name: str, values: pa.Array) -> "_Found":
        settings = self._settings.for_column(name)
        if any(map(pa.types.is_duration, self._source.types(name))):
            guess = stated or Guess("numeric")
            unit = {"duration_unit": settings.duration_unit or "s"}
            return _Found(guess, unit if guess.role == "numeric" else {})
        sample = Sample(name, values, settings)
        if (
            self._source.is_delimited
            and settings.decimal is None
            and (value := sample.thousands_point())
        ):
            raise DlrmError(thousands_problem(self._source.name, name, value))
        guess = stated or self._unless_no_feature(name, sample.role(), values)
        if is_wanted := name in wanted_ids(self._settings):
            guess = Guess("categorical") if not stated and _may_be_ids(guess, sample) else guess
        differ = (
            guess.role == "categorical" and len(pc.unique(values)) == len(values) >= FEWEST_DISTINCT
        )
        if differ and not is_wanted:
            is_hashed = self._all_hashed or settings.hash_rows
            guess = Guess("ignore", ALL_DIFFERENT) if is_hashed else guess
        if not stated and guess.role in ("lists", "categorical") and sample.has_weights():
            guess = Guess(
                guess.role, f"has numbers that are read as part of its ids. {WEIGHTS_ADVICE}"
            )
        return _Found(guess, sample.how_to_read(guess.role), differ)

    def _unless_no_feature(self, name: str, guess: Guess, values: pa.Array) -> Guess:
        """Row numbers and folder names come with a log, but are not about its rows."""
        if name in self._settings.features:
            return guess
        numbered = pc.all(pc.match_substring_regex(values, r"^\d+$")).as_py()
        if _PANDAS_INDEX.fullmatch(name) and (numbered or name.startswith("_")):
            return Guess("ignore", "is left out: it is a frame's index")
        folders = self._source.partition_values(name)
        if len(folders) == 1:
            return Guess("ignore", f"is left out: all files lie in {name}={folders.pop()}")
        first = values[:FEWEST_DISTINCT].to_pylist()
        counts_rows = any(first == [str(s + n) for n in range(FEWEST_DISTINCT)] for s in (0, 1))
        # As ids, row numbers are left out later, unless they come round again.
        return Guess("categorical") if counts_rows and name == self._source.columns[0] else guess


def wanted_ids(settings: DataConfig) -> set[str]:
    """The columns that a setting takes for ids, even if these look like numbers or never recur."""
    return {*settings.sequences.values(), *settings.pretrained()}


def _may_be_ids(guess: Guess, sample: Sample) -> bool:
    return not len(sample.values) or (guess.role == "numeric" and sample.is_whole())


@dataclass
class _Found:
    guess: Guess
    reading: Mapping[str, Any] = field(default_factory=dict)
    all_different: bool = False


def thousands_problem(source: str, column: str, value: str) -> str:
    return (
        f"{source}, column {column!r}: the point in values such as {value!r} looks like a "
        "thousands mark. If it is one, set data.decimal=',' and otherwise data.decimal=."
    )


def with_date_orders(settings: DataConfig, source: Source) -> DataConfig:
    """Where no format says whether the day or the month comes first, the input may."""
    found = {}
    for name, own in source.match(settings.timestamps).items() if settings.timestamps else []:
        if not re.search("[-/.]", settings.for_column(name).time_format or ""):
            columns = (cells.plain(make().table[own]) for make in source.blocks([own]))
            if order := find_date_order(columns):
                found[name] = {"time_format": order}
    return settings.with_overrides(found) if found else settings


def _with_stated_roles(settings: DataConfig, source: Source) -> DataConfig:
    """The settings in the input's spelling, with the roles that need no guess."""
    named = {fold(name) for name in source.own_columns if not name.startswith("Unnamed: ")}
    criteo = named == {fold(name) for name in CRITEO_COLUMNS}
    if not settings.labels and not criteo:
        raise DlrmError(
            f"name the column to predict with --label (data.label) or --regression. {source.name} "
            f"has {brief(source.columns, 50)}"
        )
    if not settings.labels:
        settings = settings.model_copy(update={"label": "label"})
    wanted = [*stated_columns(settings), *settings.overrides, *settings.sequences.values()]
    spelling = source.match(settings.features) | source.match(wanted, in_each_file=settings.labels)
    stated = Counter(spelling[name] for name in stated_columns(settings))
    if twice := [name for name, count in stated.items() if count > 1]:
        raise DlrmError(f"the column {twice[0]!r} is given more than one role")
    used = settings.features or [name for name in source.columns if name not in stated]
    source.refuse_renamed([*used, *settings.feature_columns()], [*stated, *settings.features])
    keys = {key: [spelling[n] for n in getattr(settings, key)] for key in (*ROLES, "features")}
    pairs = {spelling[name]: spelling[table] for name, table in settings.sequences.items()}
    if features := set(keys["features"]):
        given = {spelling[name] for name in settings.feature_columns()}
        weights = map(spelling.get, settings.weights_columns())
        if odd := sorted(
            (given - features) | (features & stated.keys() - given - {*keys["ignore"], *weights})
        ):
            raise DlrmError(f"data.features and the other roles disagree on {brief(odd)}")
        keys["ignore"] += [n for n in source.columns if n not in features and n not in stated]
    for role, names in (("numeric", CRITEO_NUMERIC), ("categorical", CRITEO_CATEGORICAL)) * criteo:
        keys[role] += set(source.match(names).values()) - {*stated, *keys["ignore"]}
    overrides = {
        spelling[name]: own.model_copy(update={"weights": spelling[own.weights_column]})
        if own.weights_column
        else own
        for name, own in settings.overrides.items()
    }
    binary = [spelling[name] for name in settings.binary_labels]
    auto = "criteo" if criteo else "log"
    transform = auto if settings.numeric_transform == "auto" else settings.numeric_transform
    return settings.model_copy(
        update=keys
        | {"label": binary if len(binary) > 1 else next(iter(binary), None)}
        | {"regression": [spelling[name] for name in settings.regression]}
        | {"sequences": {name: pairs[name] for name in source.columns if name in pairs}}
        | {"weight": settings.weight and spelling[settings.weight]}
        | {"overrides": overrides}
        | {"numeric_transform": transform}
    )


def _role_of(name: str, settings: DataConfig) -> str:
    return next((role for role in _ALL_ROLES if name in getattr(settings, role)), "ignore")


def _check_sequences(settings: DataConfig) -> None:
    if settings.max_length and not settings.sequences:
        raise DlrmError("data.max_length has no effect without --sequence")
    for name, table in settings.sequences.items():
        if table not in settings.categorical:
            role = "label" if table in settings.labels else _role_of(table, settings)
            raise DlrmError(
                f"the sequence {name!r} shares the table of {table!r}, which must hold one id a "
                f"row, but is in data.{role}. If it does hold ids, name it in --categorical"
            )


def check_overrides(settings: DataConfig) -> None:
    for name, own in settings.overrides.items():
        role = _role_of(name, settings)
        kinds = {role, "weighted lists"} if own.weights else {role}
        for key in own.model_dump(exclude_none=True):
            if kinds.isdisjoint(_ROLES_OF_KEYS.get(key, _ID_ROLES)):
                raise DlrmError(
                    f"data.overrides sets {key} for {name!r}, which has no effect on a column "
                    f"in data.{role}"
                )
            if key in ("min_count", "max_ids") and settings.for_column(name).hash_rows:
                raise DlrmError(f"data.overrides sets {key} for {name!r}, which is hashed")
        _check_vectors(name, settings)


def _check_vectors(name: str, settings: DataConfig) -> None:
    own = settings.own(name)
    for is_wrong, problem in (
        (own.freeze and not own.vectors, "freeze, but no file of vectors to stay at"),
        (own.scale and not own.vectors, "scale, but no file of vectors to multiply"),
        (own.freeze and (own.min_count or own.max_ids), "freeze, so that no cut of ids acts"),
        (own.vectors and own.collisions, "vectors and collisions, which exclude each other"),
        (
            own.vectors and settings.for_column(name).hash_rows,
            "vectors, which a hashed table cannot hold: set its hash_rows to 0",
        ),
    ):
        if is_wrong:
            raise DlrmError(f"for {name!r}, data.overrides sets {problem}")


def _constant_columns(source: Source, names: list[str]) -> list[str]:
    """Those with one value throughout the first block, such as the time of the export."""
    for make_block in source.blocks(names) if names else []:
        table = make_block().table
        step = len(table) // 256 + 1
        some = (cells.as_written(cells.plain(table[name])[::step], "|") for name in names)
        return [name for name, text in zip(names, some, strict=True) if len(pc.unique(text)) == 1]
    return []


def _sample(source: Source, names: list[str]) -> tuple[dict[str, pa.Array], Counter[str]]:
    """Each column's first values, and where in each file those end. Reading goes on for as long
    as some column has hardly any."""
    limit = min(_SAMPLE_ROWS, _SAMPLE_CELLS // max(len(names), 1))
    samples = dict.fromkeys(names, pa.array([], pa.string()))
    seen, ends = 0, Counter[str]()
    for make_block in source.blocks(names) if names else []:
        table = (block := make_block()).table
        for chunk in block.chunks if seen < limit else []:
            ends[chunk.file.name] = chunk.first + chunk.length
        for name in names:
            samples[name] = _joined(samples[name], table[name])
        if (seen := seen + len(table)) >= limit:
            names = [name for name in names if len(samples[name]) < _LEAST_VALUES]
        if not names:
            break
    return samples, ends


def _joined(sample: pa.Array, more: pa.ChunkedArray) -> pa.Array:
    """A sample with more cells as text, less the empty ones. Nested values stay as they are."""
    column = cells.plain(more)
    if pa.types.is_nested(sample.type) and (len(sample) or not pa.types.is_nested(column.type)):
        return sample
    if pa.types.is_nested(column.type):
        is_list = cells.is_list(column.type)
        return column.filter(
            cells.as_lists(column, "", "")[0] > 0 if is_list else column.is_valid()
        )
    try:
        text = pc.utf8_trim_whitespace(cells.as_text(column))
    except cells.BadCellsError:  # Floats too large to be ids may still be numbers.
        text = column.cast(pa.string())
    present = pc.invert(cells.is_among(pc.ascii_lower(text), ["", "nan", "na", "null", r"\n"]))
    return pa.concat_arrays([sample, text.filter(present).drop_null()])
