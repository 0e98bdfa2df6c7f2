"""The fitted encoder: raw values in, dense values and table rows out."""

from __future__ import annotations

import functools
import hashlib
import json
import math
import zlib
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from dlrm.config.data import ROLES, DataConfig
from dlrm.data.encode.columns import Columns
from dlrm.data.encode.history import History, Sketch
from dlrm.data.encode.numeric import Scale, Scales
from dlrm.data.encode.parser import MENDED, SECONDS_A_DAY, Parser, id_columns, single_tables
from dlrm.data.encode.rows import Rows, join_columns
from dlrm.data.encode.statistics import PRIOR_ROWS, Counts, Group, Statistics
from dlrm.data.encode.vocabulary import RESERVED_ROWS, IdTable, Vocabularies
from dlrm.data.manifest import opening, read_manifest, signature, write_manifest
from dlrm.data.read.names import brief
from dlrm.data.read.source import Source
from dlrm.data.schema.infer import check_overrides, with_date_orders
from dlrm.data.schema.settings import with_sizes
from dlrm.data.schema.times import ANY_UNIX_TIME, LEAST_UNIX_TIME
from dlrm.errors import DlrmError
from dlrm.notes import log
from dlrm.tasks import Task, output_names, stated_tasks

if TYPE_CHECKING:
    from dlrm.batch import Batch, InputShape

_MANIFEST = "encoder.json"
# Seconds a step, steps a cycle, and the step at which 1970 began (on a Thursday).
_CYCLES = {"hour": (3600, 24, 0), "weekday": (SECONDS_A_DAY, 7, 3)}


class Encoder:
    """Dense values are the numeric columns, the vectors, the timestamps, then the statistics.
    Tables are the categorical columns, timestamps' days, numeric buckets, timestamps' buckets,
    hours, weekdays, then lists. A sequence has no table of its own.
    """

    def __init__(
        self,
        settings: DataConfig,
        scales: Sequence[Scale],
        vocabularies: Vocabularies,
        history: History | None,
        statistics: Statistics | None = None,
        tasks: Sequence[Task] = (),
        weight_scales: Sequence[Scale] = (),
    ) -> None:
        # One binary label has no units to be fitted, and format 1 saved no task.
        self.tasks = stated_tasks(settings.labels, []) if settings.is_one_binary else tuple(tasks)
        self.settings, self.vocabularies, self.history = settings, vocabularies, history
        self.scales, self.statistics = list(scales), statistics
        self.weight_scales = list(weight_scales)
        self._weights = {scale.name: Scales([scale]) for scale in weight_scales}
        numeric = len(settings.number_columns())
        columns = numeric + len(settings.timestamps)
        self._numbers, self._times = Scales(scales[:numeric]), Scales(scales[numeric:columns])
        self._counted = Scales(scales[columns:])
        self._cycles = [kind for kind in _CYCLES if kind in settings.timestamp_tables]
        self._parser = Parser(settings, labelled=False)
        self._singles, self.id_columns = len(single_tables(settings)), id_columns(settings)
        self.sequences = [(n, of, settings.length_of(n)) for n, of in settings.sequences.items()]
        """As `SequenceShape`s."""
        self._list_tables = [*self.id_columns.values()][self._singles :]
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
    def logit_offset(self) -> float:
        """Added to a logit, it undoes the down-sampling of negatives."""
        return math.log(self.settings.negative_rate)

    @functools.cached_property
    def shape(self) -> InputShape:
        from dlrm.batch import InputShape, SequenceShape, TableShape

        tables = []
        for name, rows, _, ids_per_bag in self.tables:
            own = self.settings.own(name)
            kind = own.dim, own.collisions or 0, bool(own.freeze), bool(own.weights)
            tables.append(TableShape(name, rows, ids_per_bag, *kind, own.scale or 1.0))
        sequences = (SequenceShape(*sequence) for sequence in self.sequences)
        return InputShape(len(self.scales), tuple(tables), tuple(sequences))

    def sized_by(self, settings: DataConfig) -> Encoder:
        """With the widths and collisions that `settings` state."""
        check_overrides(sized := with_sizes(self.settings, settings))
        for name in sized.pretrained():
            if sized.own(name).dim != (width := self.settings.own(name).dim):
                raise DlrmError(f"the vectors of {name!r} have {width} values: leave its dim out")
        rest = self.scales, self.vocabularies, self.history, self.statistics, self.tasks
        return Encoder(sized, *rest, self.weight_scales)

    def roles(self) -> dict[str, Any]:
        """The columns under each role's key in `DataConfig`."""
        return self.settings.model_dump(include={*ROLES, "sequences"})

    def describe(self) -> str:
        rows = {table.name: f" ({table.rows:,} rows)" for table in self.vocabularies.tables}
        weight = [self.settings.weight] if self.settings.weight else []
        numbers = [f"{task.name} ({task.kind})" for task in self.tasks if not task.is_binary]
        roles = {"label": self.settings.binary_labels, "regression": numbers, "weight": weight}
        roles |= self.roles()
        roles["sequences"] = [f"{name} (the last {n} of {of})" for name, of, n in self.sequences]
        own = self.settings.own
        roles["vectors"] = [f"{n} ({own(n).vector_length} values)" for n in roles["vector_columns"]]
        roles["vector_columns"] = []
        roles["weighted"] = [f"{s.name} (in units of {s.spread:.3g})" for s in self.weight_scales]
        if self.statistics:
            roles["statistics"] = ["*".join(group) for group in self.statistics.groups]
        return "\n".join(
            f"{role:<12} {brief([name + rows.get(name, '') for name in names], 40)}"
            for role, names in roles.items()
            if names
        )

    def encode_rows(self, rows: Any) -> Batch:
        """Rows in memory, in any form that `predict` takes, as one batch."""
        source = Source.of(rows, self.settings, self.settings.input_columns())
        settings = with_date_orders(self.settings, source)
        parser = self._parser if settings is self.settings else Parser(settings, labelled=False)
        spelling = source.match(parser.wanted)
        parsed = [parser.parse(make(), spelling) for make in source.blocks([*spelling.values()])]
        for note in (note for each in parsed for note in each.dropped.notes(MENDED)):
            log.warning("%s", note)
        blocks = [self.assemble(self.look_up(each.columns), each.shared) for each in parsed]
        return Rows.joined(blocks).batch()

    def look_up(self, columns: Columns) -> Columns:
        """With table rows in place of the ids' keys."""
        lists = zip(self._list_tables, columns.lists(), strict=True)
        items = [self.vocabularies.rows(keys[None], table)[0] for table, keys in lists]
        ids = self.vocabularies.rows(columns.ids)
        if self.statistics:
            columns = columns._replace(statistics=self.statistics.values(columns.ids))
        return columns._replace(ids=ids, items=np.concatenate([ids.ravel()[:0], *items]))

    def assemble(self, columns: Columns, shared: Collection[str] = ()) -> Rows:
        """From columns whose ids are table rows. `shared` is as in `Parsed`."""
        numbers, seconds = columns.numbers, columns.seconds
        dense, ids = [self._numbers.dense(numbers)], [columns.ids, self._numbers.buckets(numbers)]
        if len(seconds):
            dense.append(self._times.dense(seconds))
            ids.append(self._times.buckets(seconds))
            ids += [_cycle_rows(seconds, *_CYCLES[kind]) for kind in self._cycles]
        if self.statistics:
            dense.append(self._counted.dense(columns.statistics))
        lengths = columns.lengths[: len(self.settings.lists)]
        items = columns.items[: lengths.sum()] if self.sequences else columns.items
        item_weights = self._scaled_weights(columns) if self._weights else None
        rows = join_columns(dense, ids, lengths, items, item_weights)
        labelled = columns.labels.shape[-1] == len(rows.dense)
        weighted = self.settings.weight and len(columns.weights) == len(rows.dense)
        return rows._replace(
            labels=np.ascontiguousarray(columns.labels.T) if labelled else None,
            weights=columns.weights if weighted else None,
            sequences=self._padded(columns, shared) if self.sequences else (),
        )

    def _scaled_weights(self, columns: Columns) -> np.ndarray:
        lists = zip(self.settings.lists, columns.lists("item_weights"), strict=False)
        scales = self._weights
        return np.concatenate([scales[n].dense(w[None])[0] if n in scales else w for n, w in lists])

    def _padded(self, columns: Columns, shared: Collection[str]) -> tuple[np.ndarray, ...]:
        from dlrm.kernels.ids import pad_left

        lists = [*zip(columns.lengths, columns.lists(), strict=True)][-len(self.sequences) :]
        return tuple(
            pad_left(items, lengths[:1] if name in shared else lengths, length)
            for (name, _, length), (lengths, items) in zip(self.sequences, lists, strict=True)
        )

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
        """Whether the dense values mean the same as in `base`, and no id has changed its row."""

        def layout(encoder: Encoder) -> list[Any]:
            sizes = [table.hashed and table.rows for table in encoder.vocabularies.tables]
            names = [table.name for table in encoder.tables]
            frozen = [encoder.settings.own(name).freeze for name in names]
            return [
                encoder.scales,
                names,
                sizes,
                frozen,
                encoder._fitted_tasks(),
                encoder._list_facts(),
            ]

        def keeps_rows(table: int) -> bool:
            old, new = (encoder.vocabularies.entries(table).keys for encoder in (base, self))
            return len(new) >= len(old) and not np.isin(old[old != new[: len(old)]], new).any()

        tables = range(len(self.vocabularies.tables))
        return layout(self) == layout(base) and all(map(keeps_rows, tables))

    def new_rows(self, base: Encoder) -> dict[str, np.ndarray]:
        """By table, the rows that `base` lacks, or that it had given to other ids."""
        found = {}
        for n, table in enumerate(self.vocabularies.tables):
            old, new = (encoder.vocabularies.entries(n).keys for encoder in (base, self))
            taken = np.flatnonzero(old != new[: len(old)])
            found[table.name] = np.append(taken, np.arange(len(old), len(new))) + RESERVED_ROWS
        return {name: rows for name, rows in found.items() if len(rows)}

    def digest(self) -> bytes:
        """Of what was fitted, and not of how the files were read."""
        facts = [self.scales, self.tables, self.settings.negative_rate, *self._fitted_tasks()]
        fitted = json.dumps(facts + self._list_facts()).encode()
        return hashlib.sha256(fitted + self.vocabularies.arrays["keys"].tobytes()).digest()

    def _list_facts(self) -> list[Any]:
        return [*self.sequences, *self.weight_scales]

    def _fitted_tasks(self) -> Sequence[Task]:
        return () if self.settings.is_one_binary else self.tasks

    def lineage(self) -> str:
        """Of all that a store takes over from this encoder."""
        sketches = self.history[1:] if self.history else []
        return signature(self.digest().hex(), [zlib.crc32(each.hashes.data) for each in sketches])

    def save(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        arrays, history = dict(self.vocabularies.arrays), None
        if self.history:
            unhashed, latest, earlier = self.history
            arrays |= {"latest_rows": latest.hashes, "earlier_rows": earlier.hashes}
            history = {"unhashed": unhashed, "latest": latest.limit, "earlier": earlier.limit}
        if self.statistics:
            arrays |= {f"counted_{name}": a for name, a in self.statistics.counts._asdict().items()}
        for name, array in arrays.items():
            np.save(folder / f"{name}.npy", array)
        content = {
            "settings": self.settings.model_dump(mode="json"),
            "dense": [scale._asdict() for scale in self.scales],
            "weights": [scale._asdict() for scale in self.weight_scales],
            "id_tables": [table._asdict() for table in self.vocabularies.tables],
            "history": history,
            "click_rate": self.statistics and self.statistics.rate,
            "tasks": [task._asdict() for task in self._fitted_tasks()],
        }
        write_manifest(folder / _MANIFEST, content)

    @classmethod
    def load(cls, folder: Path) -> Encoder:
        with opening(folder, "encoder"):
            content = read_manifest(folder / _MANIFEST)
            settings = DataConfig.model_validate(content["settings"])
            scales = [Scale(**scale) for scale in content["dense"]]
            arrays = {file.stem: _load(file) for file in folder.glob("*.npy")}
            if history := content.get("history"):
                sketches = (
                    Sketch(arrays.pop(f"{n}_rows"), history[n]) for n in ("latest", "earlier")
                )
                history = History(history["unhashed"], *sketches)
            else:  # Format 1 took any number for a Unix time, and did not say when ids were seen.
                arrays["ages"] = np.zeros(len(arrays["keys"]), np.int32)
                small = [s.name for s in scales if s.center - s.limit * s.spread < LEAST_UNIX_TIME]
                small = [name for name in settings.timestamps if name in small]
                unix = {} if settings.time_format else {"time_format": ANY_UNIX_TIME}
                settings = settings.with_overrides(dict.fromkeys(small, unix))
                settings = settings.model_copy(update={"statistics": []})
            statistics = None
            if groups := cast("list[Group]", settings.statistics):
                counts = Counts(*(arrays.pop(f"counted_{name}") for name in Counts._fields))
                statistics = Statistics(groups, settings.categorical, content["click_rate"], counts)
            tables = [IdTable(**table) for table in content["id_tables"]]
            tasks = [Task(**task) for task in content.get("tasks", [])]
            weights = [Scale(**scale) for scale in content.get("weights", [])]
            vocabularies = Vocabularies(tables, arrays)
            return cls(settings, scales, vocabularies, history, statistics, tasks, weights)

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
        lists = self.settings.list_columns()
        marks = {name: self.settings.for_column(name).list_separator for name in lists}
        content: dict[str, Any] = {
            "list_separator": self.settings.list_separator,
            "list_separators": marks,
            "timestamps": self.settings.timestamps,
            "logit_offset": self.logit_offset,
            "outputs": dict(zip(output_names(self.tasks), self.settings.labels, strict=True)),
            "dense": [scale._asdict() for scale in self.scales],
            "tables": tables,
        }
        own = self.settings.own
        if vectors := self.settings.vector_columns:
            content["vectors"] = {name: own(name).vector_length for name in vectors}
        if self.weight_scales:
            content["weights"] = [
                {"column": own(s.name).weights_column, "mark": own(s.name).weights_mark}
                | s._asdict()
                for s in self.weight_scales
            ]
        if self.sequences:
            content["sequences"] = [
                sequence._asdict() | {"padding": own(sequence.name).missing or []}
                for sequence in self.shape.sequences
            ]
        if self.statistics:
            pq.write_table(self.statistics.counts.to_table(), folder / "statistics.parquet")
            content["statistics"] = {
                "groups": self.statistics.groups,
                "click_rate": self.statistics.rate,
                "prior_rows": PRIOR_ROWS,
                "counts": "statistics.parquet",
            }
        write_manifest(folder / _MANIFEST, content)


def _load(file: Path) -> np.ndarray:
    """Mapped if it is large. Copy-on-write only so that Numba sees one array type."""
    return np.asarray(np.load(file, "c" if file.stat().st_size > 1 << 20 else None))


def _cycle_rows(seconds: np.ndarray, step: int, steps: int, first: int) -> np.ndarray:
    return np.nan_to_num((np.floor(seconds / step) + first) % steps + 1).astype(np.int32)
