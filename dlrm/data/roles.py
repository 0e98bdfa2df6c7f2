"""Gives each column its role: as stated, or else as a sample of the input suggests."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

import pyarrow as pa
import pyarrow.compute as pc

from dlrm.config.data import FEATURE_ROLES, ROLES, DataConfig
from dlrm.data import cells
from dlrm.data.blocks import Source, brief, fold, match_columns
from dlrm.data.delimited import DelimitedFile
from dlrm.data.guessing import digit_time_format, guess_role, names_a_time, thousands_point
from dlrm.data.layout import CRITEO_CATEGORICAL, CRITEO_COLUMNS, CRITEO_NUMERIC
from dlrm.errors import DlrmError

FEWEST_DISTINCT = 20
"""Among fewer rows than this, a different value in each may be chance."""
ALL_DIFFERENT = "is left out: it has a different value in each row"
_SAMPLE_ROWS, _SAMPLE_CELLS = 50_000, 2_000_000


@dataclass
class Roles:
    settings: DataConfig
    """With every column in a role, in the first file's order and spelling."""
    guessed: set[str] = field(default_factory=set)
    unverified: bool = False
    """Whether the guesses saw only the first rows."""
    notes: list[str] = field(default_factory=list)


def stated_columns(settings: DataConfig) -> list[str]:
    named = [settings.label, settings.weight, *settings.features(), *settings.ignore]
    return [name for name in named if name is not None]


def find_roles(
    settings: DataConfig, sources: Sequence[Source], *, hashed: bool, whole: bool
) -> Roles:
    """Guesses the roles that are not stated, from the first rows or from the `whole` input."""
    first = sources[0]
    named = {fold(name) for name in first.columns if not name.startswith("Unnamed: ")}
    criteo = named == {fold(name) for name in CRITEO_COLUMNS}
    if settings.label is None and not criteo:
        raise DlrmError(
            f"name the column to predict with --label (data.label). {first.name} has "
            f"{brief(first.columns, 50)}"
        )
    settings = settings.model_copy(update={"label": settings.label or "label"})
    spelling = match_columns(
        first.name, first.columns, [*stated_columns(settings), *settings.overrides]
    )
    stated = Counter(spelling[name] for name in stated_columns(settings))
    if twice := [name for name, count in stated.items() if count > 1]:
        raise DlrmError(f"the column {twice[0]!r} is given more than one role")
    role_of = {spelling[name]: role for role in ROLES for name in getattr(settings, role)}
    if criteo:
        for role, names in ("numeric", CRITEO_NUMERIC), ("categorical", CRITEO_CATEGORICAL):
            own = match_columns(first.name, first.columns, names).values()
            role_of |= {name: role for name in own if name not in stated}
    guessed = [name for name in first.columns if name not in stated and name not in role_of]
    numeric, times = ([n for n in role_of if role_of[n] == r] for r in ("numeric", "timestamps"))
    samples, complete = _sample(sources, [*guessed, *numeric, *times], whole)
    if not complete and not all(len(samples[name]) for name in guessed):
        samples, complete = _sample(sources, list(samples), whole=True)
    if settings.decimal is None and isinstance(first, DelimitedFile):
        _check_points(first, samples)
    times += filter(names_a_time, guessed)
    found = next(filter(None, (digit_time_format(samples[name]) for name in times)), None)
    settings = settings.model_copy(update={"time_format": settings.time_format or found})
    notes = []
    for name in guessed:
        role_of[name], remark = guess_role(name, samples[name], settings)
        if name == first.columns[0] and role_of[name] == "numeric" and _counts_rows(samples[name]):
            role_of[name] = "categorical"  # And so left out, unless its numbers come round again.
        is_hashed = hashed or settings.for_column(name).hash_rows
        if role_of[name] == "categorical" and is_hashed and _all_differ(samples[name]):
            role_of[name], remark = "ignore", ALL_DIFFERENT
        notes += [f"{name} {remark}"] if remark else []
    auto = "criteo" if criteo else "log"
    transform = auto if settings.numeric_transform == "auto" else settings.numeric_transform
    settings = settings.model_copy(
        update={role: [n for n in first.columns if role_of.get(n) == role] for role in ROLES}
        | {key: spelling.get(getattr(settings, key)) for key in ("label", "weight")}
        | {"overrides": {spelling[name]: own for name, own in settings.overrides.items()}}
        | {"numeric_transform": transform}
    )
    _check_overrides(settings)
    return Roles(settings, set(guessed), not complete, notes)


def _check_points(source: Source, samples: dict[str, pa.Array]) -> None:
    for name, sample in samples.items():
        if sample.type == pa.string() and (value := thousands_point(name, sample)):
            raise DlrmError(
                f"{source.name}, column {name!r}: the point in values such as {value!r} looks like "
                "a thousands mark. If it is one, set data.decimal=',' and otherwise data.decimal=."
            )


def _check_overrides(settings: DataConfig) -> None:
    for name, own in settings.overrides.items():
        role = next((role for role in FEATURE_ROLES if name in getattr(settings, role)), None)
        for key in own.model_dump(exclude_none=True):
            numeric = key.startswith("numeric")
            if role is None or (role != "timestamps" and numeric != (role == "numeric")):
                raise DlrmError(
                    f"data.overrides sets {key} for {name!r}, which has no effect on a column "
                    f"in data.{role or 'ignore'}"
                )
            if key in ("min_count", "max_ids") and settings.for_column(name).hash_rows:
                raise DlrmError(f"data.overrides sets {key} for {name!r}, which is hashed")


def _sample(
    sources: Sequence[Source], names: list[str], whole: bool
) -> tuple[dict[str, pa.Array], bool]:
    """Each column's values that are not missing, as text, and whether every row was seen."""
    limit = min(_SAMPLE_ROWS, _SAMPLE_CELLS // max(len(names), 1))
    samples = {name: _Sample(limit) for name in names}
    seen = 0
    for source in sources if names else []:
        spelling = match_columns(source.name, source.columns, names)
        for make_block in source.blocks(list(spelling.values())):
            if seen >= limit and not whole:
                return {name: sample.values for name, sample in samples.items()}, False
            table = make_block().table
            seen += len(table)
            for name, sample in samples.items():
                sample.add(cells.plain(table[spelling[name]]))
    return {name: sample.values for name, sample in samples.items()}, True


class _Sample:
    """Every `stride`-th value of a column. The stride doubles whenever there are too many."""

    def __init__(self, limit: int) -> None:
        self.values, self.limit, self.stride, self.seen = pa.array([], pa.string()), limit, 1, 0

    def add(self, column: pa.Array) -> None:
        if pa.types.is_nested(self.values.type):
            return
        if pa.types.is_nested(column.type):
            self.values = column
            return
        try:
            text = pc.utf8_trim_whitespace(cells.as_text(column))
        except cells.BadCellsError:  # Floats too large to be ids may still be numbers.
            text = column.cast(pa.string())
        missing = pc.is_in(pc.ascii_lower(text), pa.array(cells.MISSING_WORDS))
        text = text.filter(pc.invert(missing)).drop_null()
        self.values = pa.concat_arrays([self.values, text[-self.seen % self.stride :: self.stride]])
        self.seen += len(text)
        while len(self.values) > 2 * self.limit:
            self.values, self.stride = self.values[::2], 2 * self.stride


def _counts_rows(values: pa.Array) -> bool:
    first = values[:FEWEST_DISTINCT].to_pylist()
    return any(first == [str(start + n) for n in range(FEWEST_DISTINCT)] for start in (0, 1))


def _all_differ(values: pa.Array) -> bool:
    return len(pc.unique(values)) == len(values) >= FEWEST_DISTINCT
