"""Decides what each column is, from its name and a sample of its values."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dlrm.config.data import FEATURE_ROLES, ROLES, DataConfig
from dlrm.data import cells
from dlrm.data.blocks import Source, brief, fold, match_columns
from dlrm.data.layout import CRITEO_CATEGORICAL, CRITEO_COLUMNS, CRITEO_NUMERIC
from dlrm.errors import DlrmError

FEWEST_DISTINCT = 20
"""Among fewer rows than this, a different value in each may be chance."""
_SAMPLE_ROWS, _SAMPLE_CELLS = 50_000, 2_000_000

_ID_WORDS = "id|ids|uid|uuid|guid|key|code|sku|zip|zipcode|postcode|hash|idx|ip|category|cat"
_ENTITIES = (
    "user|item|movie|product|customer|ad|advertiser|publisher|site|app|shop|store|seller|brand|"
    "session|device|video|song|artist|author|article|book|creative|query|account|member|merchant"
)
_ID_NAME = re.compile(
    rf"(.* )?({_ID_WORDS})( \d+)?|id .*|({_ENTITIES})( ?id| no| number)?|(c|unnamed) \d+|index"
    r"|\w{3,}(?<![ab])(?<!val)id"  # `orderid`, but not `prepaid`, `maxbid` or `invalid`
)
_TIME_NAME = re.compile(r".*(time|date|epoch|created|updated).*|(.* )?(ts|at|dt|t)( .*)?")
# Also `1,5`, `$1,200`, `(3)` and `12%`: the column is numeric, and its first value gets a message.
_NUMBER = r"(?i)^[-+(\x{2212}]?[$€£]?((\d[\d,.'\pZ]*|\.\d+)(e[-+]?\d{1,3})? ?[-)%€]?|inf|infinity)$"
_DOTTED = r"^\d+(\.\d+){2,}$|^\d+( \d+)+$"
_ISO_TIME = r"^\d{4}-\d\d-\d\d([T ]\d\d:\d\d.*)?$"
_OTHER_DATE = r"^\d{1,4}[-/.]\d\d?[-/.]\d{2,4}( .*)?$"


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
    open_columns = [name for name in first.columns if name not in stated and name not in role_of]
    samples, complete = _sample(sources, open_columns, whole)
    if not complete and not all(map(len, samples.values())):
        samples, complete = _sample(sources, open_columns, whole=True)
    notes = []
    for name, sample in samples.items():
        role_of[name], remark = _guess(name, sample, settings)
        if name == first.columns[0] and role_of[name] == "numeric" and _counts_rows(sample):
            role_of[name] = "categorical"  # And so left out, unless its numbers come round again.
        own_hash = settings.for_column(name).hash_rows
        if role_of[name] == "categorical" and (hashed or own_hash) and _all_differ(sample):
            role_of[name], remark = "ignore", "is left out: it has a different value in each row"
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
    return Roles(settings, set(samples), not complete, notes)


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


def _guess(name: str, values: pa.Array, settings: DataConfig) -> tuple[str, str]:
    """A role, and anything that the user should hear about it."""
    if cells.is_list(values.type):
        item = values.type.value_type
        if not pa.types.is_nested(item) and not _has_fractions(values.flatten()):
            return "lists", ""
    if pa.types.is_nested(values.type):
        return "ignore", f"is left out: {values.type} holds neither numbers nor ids"
    if not len(values):
        return "ignore", "is left out: it has no values"
    distinct, counts = pc.value_counts(values).flatten()
    strays = min(max(2, len(values) // 1000), (len(values) - 1) // 4)

    def matching(pattern: str) -> int:
        return pc.sum(counts.filter(pc.match_substring_regex(distinct, pattern))).as_py() or 0

    def nearly_all(pattern: str) -> bool:
        """A few exceptions are bad rows to report, and no reason for another role."""
        return matching(pattern) >= len(values) - strays

    words = " ".join(re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+", name)).lower()
    if matching(re.escape(settings.list_separator)) > strays or nearly_all(
        r"(?s)^\[[^,]*\]$|^\[.*,.*\]$"
    ):
        return "lists", ""
    if nearly_all(_ISO_TIME) or _fits_format(distinct, settings.time_format):
        return "timestamps", ""
    if nearly_all(_OTHER_DATE):
        return "categorical", "is read as ids. If it holds dates, set data.time_format"
    if not nearly_all(_NUMBER) or matching(_DOTTED) > strays:
        return "categorical", ""
    whole = r"^-?\d+(\.0+)?$"
    surely_ids = words.rpartition(" ")[2] == "id"
    if surely_ids or (_ID_NAME.fullmatch(words) and nearly_all(whole + r"|[eE]\+\d\d$")):
        return "categorical", ""
    plain = values.filter(pc.match_substring_regex(values, r"^-?\d+(\.\d+)?$"))
    numbers = cells.as_numbers(plain)
    if len(numbers) and _TIME_NAME.fullmatch(words):
        earliest, latest = np.quantile(cells.unix_seconds(numbers), [0.05, 0.95])
        if earliest > 3e8 and latest < 4.2e9:
            return "timestamps", ""
    if nearly_all(whole):
        padded = matching(r"^0\d") > 0
        typical = np.median(np.abs(numbers))
        hashes = typical > 1e15 or (typical > 1e8 and 2 * len(distinct) < len(values))
        if padded or hashes:
            return "categorical", ""
    return "numeric", ""


def _counts_rows(values: pa.Array) -> bool:
    first = values[:FEWEST_DISTINCT].to_pylist()
    return any(first == [str(start + n) for n in range(FEWEST_DISTINCT)] for start in (0, 1))


def _has_fractions(items: pa.Array) -> bool:
    return pa.types.is_floating(items.type) and bool(
        pc.any(pc.not_equal(items, pc.floor(items))).as_py()
    )


def _fits_format(values: pa.Array, time_format: str | None) -> bool:
    if time_format is None:
        return False
    try:
        for value in values[:20].to_pylist():
            datetime.strptime(value, time_format)
    except ValueError:
        return False
    return True


def _all_differ(values: pa.Array) -> bool:
    return len(pc.unique(values)) == len(values) >= FEWEST_DISTINCT
