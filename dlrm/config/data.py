"""Settings for reading and encoding a log."""

import codecs
import os
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import Field, PositiveInt, field_validator, model_validator

from dlrm.config.section import Section

Transform = Literal["log", "standard", "criteo", "none"]
TimeTable = Literal["bucket", "hour", "weekday", "day"]
TableRows = Annotated[int, Field(ge=1, lt=2**31 - 2)]
Buckets = Annotated[int, Field(ge=0, le=4096)]
Group = Annotated[list[str], Field(min_length=1, max_length=3)]
DurationUnit = Literal["s", "ms", "us", "ns"]
MaxLength = Annotated[int, Field(ge=1, le=1024)]

FEATURE_ROLES = ("categorical", "numeric", "lists", "timestamps", "vector_columns")
ROLES = (*FEATURE_ROLES, "ignore")
"""The keys that list columns. `sequences` is a role too, but maps its columns to others."""
SIZE_KEYS = ("dim", "collisions")
"""The overrides that shape a table, and have no effect on the encoded rows."""
DEFAULT_MAX_LENGTH, MAX_VECTOR_LENGTH = 50, 4096


class ColumnConfig(Section):
    """One column's exceptions to the `data` keys of the same names, and keys of its own."""

    min_count: PositiveInt | None = None
    max_ids: TableRows | None = None
    hash_rows: TableRows | Literal[0] | None = None
    """0 gives the column a vocabulary where the others are hashed."""
    numeric_transform: Transform | None = None
    numeric_buckets: Buckets | None = None
    list_separator: str | None = Field(default=None, min_length=1)
    time_format: str | None = None
    missing: list[str] | None = None
    """In a sequence, its padding."""
    duration_unit: DurationUnit | None = None
    max_length: MaxLength | None = None
    leak_check: bool | None = None
    """False keeps a sequence that holds the row's own id just where the label is 1."""
    dim: int | None = Field(default=None, ge=1, le=2**16)
    """The width of the table's rows, which are projected to `model.dim`."""
    collisions: int | None = Field(default=None, ge=2, lt=2**31)
    """Makes a quotient-remainder table, in which this many ids share each quotient's row."""
    vectors: str | None = Field(default=None, min_length=1)
    """A file of `id` and `embedding`, which the table starts from."""
    freeze: bool | None = None
    """Whether the table stays at its `vectors`."""
    scale: float | None = Field(default=None, gt=0)
    """What the `vectors` are multiplied by on their way to the network. Unset, long ones shrink."""
    weights: str | None = Field(default=None, min_length=1)
    """The column of a list's weights, or the mark between each id and its weight, such as `:`."""
    vector_length: int | None = Field(default=None, ge=1, le=MAX_VECTOR_LENGTH)
    """How many numbers each of the column's vectors holds."""

    @field_validator("vectors", mode="before")
    @classmethod
    def _path_as_text(cls, path: Any) -> Any:
        return os.fspath(path) if isinstance(path, os.PathLike) else path

    @property
    def weights_column(self) -> str | None:
        return self.weights if any(map(str.isalnum, self.weights or "")) else None

    @property
    def weights_mark(self) -> str | None:
        return None if self.weights_column else self.weights


_NO_OVERRIDES = ColumnConfig()


class DataConfig(Section):
    train: list[str] = []
    """Files, folders, globs or URLs to train on, or one prepared store."""
    valid: list[str] = []
    """The same, to validate on. Without them, training rows are held out."""
    holdout: Literal["auto", "random", "tail", "time", "user"] = "auto"
    """Which rows are held out. `auto` takes the latest where the rows are about in time order."""
    valid_fraction: float = Field(default=0.1, gt=0, lt=1)
    """The share of rows held out."""
    negative_rate: float = Field(default=1.0, gt=0, le=1)
    """The share of negative training rows kept. Probabilities are corrected for it."""

    label: str | list[str] | None = None
    """The column to predict, or several. Each holds one of two classes."""
    regression: list[str] = []
    """Columns of numbers to predict, such as a watch time or a rate."""
    positive: str | None = None
    """The label's value for a click, where it is not 1, true or yes."""
    weight: str | None = None
    """The column that holds each row's weight."""
    user: str | None = None
    """The column that `holdout: user` and `training.stop_on: user_auc` group rows by."""
    features: list[str] = []
    """The only columns to learn from. By default, all that are not in `ignore`."""
    categorical: list[str] = []
    """Columns that hold one id each."""
    numeric: list[str] = []
    """Columns that hold numbers."""
    lists: list[str] = []
    """Columns that hold any number of ids each."""
    timestamps: list[str] = []
    """Columns that hold dates and times, or Unix times."""
    vector_columns: list[str] = []
    """Columns that hold the same number of floats in each row, such as a text's embedding."""
    sequences: dict[str, str] = {}
    """Ordered lists of ids, each with the column whose table it shares: `{history: item}`."""
    ignore: list[str] = []
    """Columns to leave out."""

    columns: list[str] = []
    """The columns' names, in order, for text files without a header."""
    delimiter: str | None = None
    """What separates a text file's fields. By default it is found among , tab ; and |."""
    quoted: bool | None = None
    """Whether quotes enclose fields. Unset, they do, and a doubtful pair is refused."""
    list_separator: str = Field(default="|", min_length=1)
    """What joins a list's ids in text. Beside `|`, a column's own mark is found."""
    missing: list[str] = []
    """More words that stand for a missing number or time."""
    decimal: Literal[".", ","] | None = None
    """The decimal mark in delimited text. Unset, it is `.`, and a doubtful column is refused."""
    time_format: str | None = None
    """A `strptime` format, such as `%d/%m/%Y`, for times that are ambiguous or unusual."""
    duration_unit: DurationUnit | None = None
    """What a duration counts as a number. Columns of durations are found, and count seconds."""
    hex_ids: bool = False
    """Read ids that are stored as 32-bit integers as Criteo's text has them: 8 hex digits."""
    encoding: str = "utf-8"
    """The text files' encoding."""
    skip_bad_rows: bool = False
    """Skip and count the rows that cannot be read, instead of stopping. `predict` keeps them."""

    min_count: PositiveInt = 5
    """Ids seen fewer times than this share the row for unknown ids."""
    max_ids: TableRows | None = None
    """The most ids in a vocabulary. The most frequent are kept."""
    hash_rows: TableRows | None = None
    """Hash each id column into this many rows, instead of building its vocabulary."""
    max_length: MaxLength | None = None
    """A sequence keeps this many of its latest ids. Unset, 50, or fewer if the log's all are."""
    numeric_transform: Literal["auto"] | Transform = "auto"
    """How numbers become dense values. `auto` is `criteo` for Criteo's columns, else `log`."""
    numeric_buckets: Buckets = 64
    """Each numeric column also indexes a table of about this many quantiles. 0 is no table."""
    timestamp_tables: list[TimeTable] = ["bucket", "hour", "weekday", "day"]
    """The tables that each timestamp indexes, beside being a dense value."""
    statistics: Literal["auto"] | list[Group] = "auto"
    """Id columns whose counts and click rates are inputs, as in `[[user], [user, item]]`."""
    overrides: dict[str, ColumnConfig] = {}
    """[Keys by column](data.md#keys-by-column), as in `{userId: {min_count: 1, dim: 8}}`."""

    @field_validator("label")
    @classmethod
    def _lone_label_as_text(cls, label: str | list[str] | None) -> str | list[str] | None:
        return next(iter(label), None) if isinstance(label, list) and len(label) < 2 else label

    @field_validator("sequences", mode="before")
    @classmethod
    def _read_pairs(cls, given: Any) -> Any:
        """As the flag has them: `history=item,searches=query`, or a list of such texts."""
        if not isinstance(given, str | list | tuple):
            return given
        pairs: dict[str, str] = {}
        for pair in (given if isinstance(given, str) else ",".join(map(str, given))).split(","):
            name, _, table = map(str.strip, pair.partition("="))
            if given and not (name and table and pairs.setdefault(name, table) == table):
                raise ValueError("takes each list's column with one id column, as in history=item")
        return pairs

    @field_validator("delimiter")
    @classmethod
    def _check_delimiter(cls, delimiter: str | None) -> str | None:
        if delimiter in ("tab", r"\t"):
            return "\t"
        if delimiter is not None and (len(delimiter.encode()) != 1 or delimiter in '"\r\n\0'):
            raise ValueError("must be `tab`, or one ASCII character other than a quote")
        return delimiter

    @field_validator("encoding")
    @classmethod
    def _check_encoding(cls, encoding: str) -> str:
        try:
            "".encode(encoding)
        except LookupError:
            raise ValueError("must name a text encoding, such as cp1252 or utf-16") from None
        return codecs.lookup(encoding).name

    @model_validator(mode="after")
    def _check_keys_act(self) -> Self:
        if self.valid and self.changed("holdout", "valid_fraction"):
            raise ValueError("holdout and valid_fraction have no effect beside data.valid")
        if self.holdout == "user" and not self.user:
            raise ValueError("holdout=user needs the users' column in data.user")
        all_hashed = self.hash_rows and all(own.hash_rows != 0 for own in self.overrides.values())
        if all_hashed and self.cuts_vocabularies():
            raise ValueError("min_count and max_ids have no effect beside data.hash_rows")
        return self

    @property
    def binary_labels(self) -> list[str]:
        return [self.label] if isinstance(self.label, str) else list(self.label or [])

    @property
    def labels(self) -> list[str]:
        """All that is predicted, in the order of the model's outputs."""
        return self.binary_labels + self.regression

    @property
    def is_one_binary(self) -> bool:
        return len(self.binary_labels) < 2 and not self.regression

    def label_keys(self) -> dict[str, Any]:
        """The overrides that give another config these labels."""
        return {"data.label": self.label, "data.regression": self.regression}

    def cuts_vocabularies(self) -> bool:
        """Whether a cut was asked for. Hashing makes none, which is what `min_count: 1` says."""
        return self.max_ids is not None or (self.min_count > 1 and bool(self.changed("min_count")))

    def feature_columns(self) -> list[str]:
        """The columns that have a role as the model's inputs."""
        return [name for role in (*FEATURE_ROLES, "sequences") for name in getattr(self, role)]

    def weights_columns(self) -> list[str]:
        """The columns that hold the weights of a list's ids."""
        names = [own.weights_column for own in self.overrides.values() if own.weights]
        return list(dict.fromkeys(filter(None, names)))

    def input_columns(self) -> list[str]:
        """All that scoring reads."""
        return self.feature_columns() + self.weights_columns()

    def number_columns(self) -> list[str]:
        """The column of each number that a row holds: the numeric ones, then the vectors'."""
        lengths = ((name, self.own(name).vector_length or 0) for name in self.vector_columns)
        return self.numeric + [name for name, length in lengths for _ in range(length)]

    def weighted_lists(self) -> list[str]:
        return [name for name in self.lists if self.own(name).weights]

    def pretrained(self) -> list[str]:
        """The columns whose tables start from a file."""
        return [name for name, own in self.overrides.items() if own.vectors]

    def list_columns(self) -> list[str]:
        """The columns that are read as lists of ids."""
        return [*self.lists, *self.sequences]

    def length_of(self, sequence: str) -> int:
        return self.for_column(sequence).max_length or DEFAULT_MAX_LENGTH

    def table_sizes(self) -> dict[str, dict[str, int]]:
        """The columns that state any of `SIZE_KEYS`, with those."""
        overrides = self.overrides.items()
        sizes = {n: own.model_dump(include={*SIZE_KEYS}, exclude_none=True) for n, own in overrides}
        return {name: stated for name, stated in sizes.items() if stated}

    def own(self, name: str) -> ColumnConfig:
        return self.overrides.get(name, _NO_OVERRIDES)

    def for_column(self, name: str) -> "DataConfig":
        """These settings with the column's overrides applied."""
        if name not in self.overrides:
            return self
        own = self.overrides[name].model_dump(exclude_none=True)
        return self.model_copy(update={key: own[key] for key in own if key in vars(self)})

    def with_overrides(self, found: Mapping[str, Mapping[str, Any]]) -> "DataConfig":
        """These settings with more exceptions by column. None takes one away."""
        overrides = dict(self.overrides)
        for name, keys in found.items():
            overrides[name] = self.own(name).model_copy(update=keys)
        kept = {name: own for name, own in overrides.items() if own.model_dump(exclude_none=True)}
        return self.model_copy(update={"overrides": kept})
