"""The fitted encoder: raw values in, dense values and table rows out."""

from __future__ import annotations

import functools
import hashlib
import json
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from dlrm.config.data import ROLES, DataConfig
from dlrm.data.blocks import brief, fold
from dlrm.data.frames import is_one_bag, is_scalar
from dlrm.data.manifest import opening, read_manifest, write_manifest
from dlrm.data.numeric import Scale, Scales
from dlrm.data.parsing import SECONDS_A_DAY, Parsed, Parser, single_tables
from dlrm.data.rows import Rows, join_columns
from dlrm.data.vocabulary import RESERVED_ROWS, IdTable, Vocabularies
from dlrm.errors import DlrmError

if TYPE_CHECKING:
    from dlrm.batch import Batch, InputShape

_MANIFEST = "encoder.json"
# Seconds a step, steps a cycle, and the step at which 1970 began (on a Thursday).
_CYCLES = {"hour": (3600, 24, 0), "weekday": (SECONDS_A_DAY, 7, 3)}


class Encoder:
    """Dense values are the numeric columns, then the timestamps. Tables are the categorical
    columns, timestamps' days, numeric buckets, timestamps' buckets, hours, weekdays, then lists.
    """

    def __init__(
        self, settings: DataConfig, scales: Sequence[Scale], vocabularies: Vocabularies
    ) -> None:
        self.settings, self.vocabularies = settings, vocabularies
        self.scales = list(scales)
        self._numbers = Scales(scales[: len(settings.numeric)])
        self._times = Scales(scales[len(settings.numeric) :])
        self._cycles = [kind for kind in _CYCLES if kind in settings.timestamp_tables]
        self._singles = len(single_tables(settings))
        self._parser_for = functools.lru_cache(64)(
            lambda columns: Parser(settings, "the row", columns, labelled=False)
        )
        derived = [
            IdTable(f"{scale.name}:bucket", len(scale.edges or []) + 2, False)
            for scale in self._numbers.bucketed + self._times.bucketed
        ] + [
            IdTable(f"{name}:{kind}", _CYCLES[kind][1] + 1, False)
            for kind in self._cycles
            for name in settings.timestamps
        ]
        ids = vocabularies.tables
        self.tables = [*ids[: self._singles], *derived, *ids[self._singles :]]

    @property
    def label(self) -> str:
        assert self.settings.label is not None
        return self.settings.label

    @property
    def logit_offset(self) -> float:
        """Added to a logit, it undoes the down-sampling of negatives."""
        return math.log(self.settings.negative_rate)

    @functools.cached_property
    def shape(self) -> InputShape:
        from dlrm.batch import InputShape, TableShape

        tables = (TableShape(table.name, table.rows, table.ids_per_bag) for table in self.tables)
        return InputShape(len(self.scales), tuple(tables))

    def roles(self) -> dict[str, list[str]]:
        """The columns under each role's key in `DataConfig`."""
        return {role: list(getattr(self.settings, role)) for role in ROLES}

    def describe(self) -> str:
        rows = {table.name: f" ({table.rows:,} rows)" for table in self.vocabularies.tables}
        weight = [self.settings.weight] if self.settings.weight else []
        roles = {"label": [self.label], "weight": weight, **self.roles()}
        return "\n".join(
            f"{role:<12} {brief([name + rows.get(name, '') for name in names], 40)}"
            for role, names in roles.items()
            if names
        )

    def is_row(self, values: Mapping[str, Any]) -> bool:
        """Whether this is one row rather than columns: only list columns hold sequences."""
        lists = {fold(name) for name in self.settings.lists}
        return all(
            is_scalar(value) or (fold(str(name)) in lists and is_one_bag(value))
            for name, value in values.items()
        )

    def encode_rows(self, rows: Sequence[Mapping[str, Any]]) -> Batch:
        """What `Scan` gives for these rows, at a fraction of its cost where they are few."""
        columns = tuple(dict.fromkeys(str(name) for row in rows for name in row))
        parser = self._parser_for(columns if rows else tuple(self.settings.features()))
        parsed = parser.parse_rows(rows)
        return self.assemble(parsed.numbers, parsed.seconds, *self.find_rows(parsed)).batch()

    def find_rows(self, parsed: Parsed) -> tuple[np.ndarray, list[tuple[np.ndarray, np.ndarray]]]:
        """The rows of the single ids, and each list column's lengths and rows."""
        bags = [
            (lengths, self.vocabularies.rows(items.keys[None], table)[0])
            for table, (lengths, items) in enumerate(parsed.bags, self._singles)
        ]
        return self.vocabularies.rows(parsed.singles.keys), bags

    def assemble(
        self,
        numbers: np.ndarray,
        seconds: np.ndarray,
        singles: np.ndarray,
        bags: Sequence[tuple[np.ndarray, np.ndarray]],
    ) -> Rows:
        dense, ids = [self._numbers.dense(numbers)], [singles, self._numbers.buckets(numbers)]
        if len(seconds):
            dense.append(self._times.dense(seconds))
            ids.append(self._times.buckets(seconds))
            ids += [_cycle_rows(seconds, *_CYCLES[kind]) for kind in self._cycles]
        return join_columns(dense, ids, bags)

    def table_ids(self, table_name: str) -> pa.Table:
        """The raw ids of a table that has a vocabulary, each with its row."""
        if table_name not in self.vocabulary_names():
            raise DlrmError(f"{table_name!r} is not a table with a vocabulary")
        names = [table.name for table in self.vocabularies.tables]
        text = self.vocabularies.entries(names.index(table_name)).text
        return pa.table({"id": text, "row": np.arange(len(text), dtype=np.int32) + RESERVED_ROWS})

    def vocabulary_names(self) -> list[str]:
        return [table.name for table in self.vocabularies.tables if not table.hashed]

    def extends(self, base: Encoder) -> bool:
        """Whether each of `base`'s rows and dense values means the same here."""

        def layout(encoder: Encoder) -> list[Any]:
            sizes = [table.hashed and table.rows for table in encoder.vocabularies.tables]
            return [encoder.scales, [table.name for table in encoder.tables], sizes]

        pairs = (
            (base.vocabularies.entries(n).keys, self.vocabularies.entries(n).keys)
            for n in range(len(base.vocabularies.tables))
        )
        return layout(self) == layout(base) and all(
            np.array_equal(old, new[: len(old)]) for old, new in pairs
        )

    def digest(self) -> bytes:
        """Of what was fitted, and not of how the files were read."""
        fitted = json.dumps([self.scales, self.tables, self.settings.negative_rate]).encode()
        return hashlib.sha256(fitted + self.vocabularies.arrays["keys"].tobytes()).digest()

    def save(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.vocabularies.save(folder)
        content = {
            "settings": self.settings.model_dump(mode="json"),
            "dense": [scale._asdict() for scale in self.scales],
            "id_tables": [table._asdict() for table in self.vocabularies.tables],
        }
        write_manifest(folder / _MANIFEST, content)

    @classmethod
    def load(cls, folder: Path) -> Encoder:
        with opening(folder, "encoder"):
            content = read_manifest(folder / _MANIFEST)
            tables = [IdTable(**table) for table in content["id_tables"]]
            return cls(
                DataConfig.model_validate(content["settings"]),
                [Scale(**scale) for scale in content["dense"]],
                Vocabularies.load(tables, folder),
            )

    def export(self, folder: Path) -> None:
        """Writes JSON and Parquet from which encoding can be redone without this package."""
        folder.mkdir(parents=True, exist_ok=True)
        ids = {table.name: table for table in self.vocabularies.tables}
        tables = []
        for n, (name, rows, hashed, _) in enumerate(self.tables):
            derived = name not in self.settings.categorical + self.settings.lists
            column, _, reads = name.rpartition(":") if derived else (name, "", "id")
            reads = "list" if name in self.settings.lists else reads
            file = f"vocabulary_{n}.parquet" if name in ids and not hashed else None
            if file:
                pq.write_table(self.table_ids(name), folder / file)
            table = {"name": name, "column": column, "reads": reads, "rows": rows}
            tables.append(table | {"hashed": hashed, "vocabulary": file})
        content = {
            "list_separator": self.settings.list_separator,
            "timestamps": self.settings.timestamps,
            "logit_offset": self.logit_offset,
            "dense": [scale._asdict() for scale in self.scales],
            "tables": tables,
        }
        write_manifest(folder / _MANIFEST, content)


def _cycle_rows(seconds: np.ndarray, step: int, steps: int, first: int) -> np.ndarray:
    return np.nan_to_num((np.floor(seconds / step) + first) % steps + 1).astype(np.int32)
