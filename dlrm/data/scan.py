"""Streams raw rows through a fitted encoder, for scoring and evaluation."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pyarrow as pa

from dlrm.config import DataConfig
from dlrm.data.blocks import Block, Dropped, brief, fold, match_columns
from dlrm.data.encoder import Encoder
from dlrm.data.parsing import MENDED, Parser
from dlrm.data.settings import for_scanning
from dlrm.data.sources import open_sources
from dlrm.data.threads import map_ahead
from dlrm.data.vocabulary import spelling_warning

if TYPE_CHECKING:
    from dlrm.batch import Batch


class _Job(NamedTuple):
    make_block: Callable[[], Block]
    parser: Parser
    kept: dict[str, str]


class _Done(NamedTuple):
    batch: Batch
    kept: pa.Table
    dropped: Dropped
    counts: np.ndarray
    """[id tables, 2]: how many ids were present, and how many of them unknown."""
    integer_ids: set[str]
    fractions: np.ndarray
    """For each numeric column, whether it held one."""


class Scan:
    """Yields `(batch, kept columns)` in input order. Afterwards, `notes` says what was odd.

    `source` is paths, folders or globs, or anything that `to_table` takes. Every file's header
    is checked at once. `settings` changes how files are read, at the keys that it sets.
    """

    def __init__(
        self,
        encoder: Encoder,
        source: Any,
        *,
        labelled: bool,
        keep: Sequence[str] = (),
        settings: DataConfig | None = None,
    ) -> None:
        self.encoder, self.labelled = encoder, labelled
        self.notes: list[str] = []
        self._settings = reading = for_scanning(encoder.settings, settings)
        expected = [*reading.features(), *keep, *([reading.label or ""] if labelled else [])]
        self._inputs = []
        for each in open_sources(source, reading, expected):
            weighted = fold(reading.weight or "") in map(fold, each.columns)
            own = reading if weighted else reading.model_copy(update={"weight": None})
            parser = Parser(own, each.name, each.columns, labelled)
            self._inputs.append((each, parser, match_columns(each.name, each.columns, keep)))

    def __iter__(self) -> Iterator[tuple[Batch, pa.Table]]:
        jobs = self._jobs()
        first = list(itertools.islice(jobs, 2))
        # Threads would cost a small request more than they save.
        mapping = map_ahead if len(first) > 1 else map
        dropped, integer_ids, clicks = Dropped(), set(), False
        counts = np.zeros((len(self.encoder.vocabularies.tables), 2), np.int64)
        fractions = np.zeros(len(self._settings.numeric), bool)
        for done in mapping(self._encode, itertools.chain(first, jobs)):
            dropped.add(done.dropped)
            counts += done.counts
            fractions |= done.fractions
            integer_ids |= done.integer_ids
            clicks = clicks or done.batch.labels is None or bool(done.batch.labels.any())
            if len(done.batch):
                yield done.batch, done.kept
        fate = "skipped" if self.labelled else MENDED
        self.notes = dropped.notes(fate) + self._unknown_notes(counts, integer_ids)
        pairs = zip(self.encoder.scales, fractions, strict=False)
        if names := [scale.name for scale, fractional in pairs if fractional and scale.whole]:
            self.notes.append(
                f"warning: there are fractions in {brief(names)}, which held only whole numbers "
                "in training. Is a thousands mark being read as a decimal mark?"
            )
        if self.labelled and self._settings.positive and not clicks:
            self.notes.append(f"warning: no label is {self._settings.positive!r} (data.positive)")

    def _jobs(self) -> Iterator[_Job]:
        for source, parser, kept in self._inputs:
            columns = list(dict.fromkeys([*parser.spelling.values(), *kept.values()]))
            for make_block in source.blocks(columns):
                yield _Job(make_block, parser, kept)

    def _encode(self, job: _Job) -> _Done:
        parsed, block = job.parser.parse(job.make_block())
        singles, bags = self.encoder.find_rows(parsed)
        rows = self.encoder.assemble(parsed.numbers, parsed.seconds, singles, bags)
        batch = rows._replace(labels=parsed.labels, weights=parsed.weights).batch()
        kept = block.table.select(list(job.kept.values())).rename_columns(list(job.kept))
        counts = [
            (np.count_nonzero(found), np.count_nonzero(found == 1))
            for found in [*singles, *(found for _, found in bags)]
        ]
        types = dict(zip(block.table.column_names, block.table.schema.types, strict=True))
        integers = {n for n, own in job.parser.spelling.items() if pa.types.is_integer(types[own])}
        fractions = (parsed.numbers > np.floor(parsed.numbers)).any(axis=1)
        tallies = np.array(counts, int).reshape(-1, 2)
        return _Done(batch, kept, block.dropped, tallies, integers, fractions)

    def _unknown_notes(self, counts: np.ndarray, integer_ids: set[str]) -> list[str]:
        columns = {*self._settings.categorical, *self._settings.lists}
        tables = {
            table.name: count
            for table, count in zip(self.encoder.vocabularies.tables, counts, strict=True)
            if table.name in columns and not table.hashed
        }
        present, unknown = np.sum([(0, 0), *tables.values()], axis=0)
        if not unknown:
            return []
        notes = [f"{unknown:,} ids ({unknown / present:.1%}) were unseen or rare in training"]
        mostly = {name: part / whole for name, (whole, part) in tables.items() if 2 * part > whole}
        if mostly:
            shares = [f"{name} ({share:.0%})" for name, share in mostly.items()]
            notes.append(f"warning: most ids are unknown in {brief(shares)}")
        for name in (name for name in mostly if name in integer_ids):
            known = self.encoder.table_ids(name)["id"]
            if warning := spelling_warning(name, "these rows", "training", known):
                return notes + warning
        return notes
