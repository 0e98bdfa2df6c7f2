"""Streams raw rows through a fitted encoder, for scoring and evaluation."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dlrm.config import DataConfig
from dlrm.data.encode.columns import Columns
from dlrm.data.encode.encoder import Encoder
from dlrm.data.encode.parser import MENDED, Dropped, Parsed, Parser
from dlrm.data.encode.rows import Rows
from dlrm.data.encode.vocabulary import UNKNOWN_ROW
from dlrm.data.read.block import Block
from dlrm.data.read.names import brief, fold
from dlrm.data.read.source import Source
from dlrm.data.schema import column_parsers as cells
from dlrm.data.schema.guess import respelling
from dlrm.data.schema.infer import thousands_problem, with_date_orders
from dlrm.data.schema.settings import for_scanning
from dlrm.data.threads import map_ahead
from dlrm.errors import DlrmError

if TYPE_CHECKING:
    from dlrm.batch import Batch

_TELLING_IDS = 10
"""Fewer ids than this may all be new by chance."""


_NOTHING_KEPT = pa.table({})


class EncodedBlock(NamedTuple):
    columns: Columns
    """As parsed, before `Encoder.look_up`."""
    rows: Rows
    kept: pa.Table


class IdCount(NamedTuple):
    unknown: int
    present: int


class Ranks(Protocol):
    rank: int
    size: int

    def all_gather(self, value: Any) -> list[Any]: ...


class Scan:
    """Yields `(batch, kept columns)` in input order. Afterwards, `notes` says what was odd, and
    `id_counts` has each column with a vocabulary.

    `source` is paths, folders, globs or URLs, or anything that `to_table` takes. Every file's
    header is checked at once. `settings` changes how files are read, at the keys that it sets.
    Several `ranks` take blocks in turn. Each then also yields its empty ones, and gets all's notes.
    """

    def __init__(
        self,
        encoder: Encoder,
        source: Any,
        *,
        labelled: bool,
        keep: Sequence[str] = (),
        settings: DataConfig | None = None,
        ranks: Ranks | None = None,
    ) -> None:
        self.encoder, self.labelled, self._ranks = encoder, labelled, ranks
        self.notes: list[str] = []
        self.id_counts: dict[str, IdCount] = {}
        settings = for_scanning(encoder.settings, settings)
        label = settings.labels * labelled
        self.source = Source.of(source, settings, [*settings.input_columns(), *keep, *label])
        if settings.weight and fold(settings.weight) not in map(fold, self.source.columns):
            settings = settings.model_copy(update={"weight": None})
        self._parser = Parser(with_date_orders(settings, self.source), labelled)
        self._spelling = self.source.match(self._parser.wanted, in_each_file=label)
        self._kept = self.source.match(keep) if keep else {}
        self._spelled_alike: set[int] = set()

    def __iter__(self) -> Iterator[tuple[Batch, pa.Table]]:
        return ((block.rows.batch(), block.kept) for block in self.blocks())

    def blocks(self) -> Iterator[EncodedBlock]:
        blocks = self.source.blocks([*{*self._spelling.values(), *self._kept.values()}])
        if self._ranks:
            blocks = itertools.islice(blocks, self._ranks.rank, None, self._ranks.size)
        first = list(itertools.islice(blocks, 2))
        # Threads would cost a small request more than they save.
        mapping = map_ahead if len(first) > 1 else map
        self._dropped = Dropped()
        self._counts = np.zeros((2, len(self.encoder.id_columns)), np.int64)
        for block, lost, ids in mapping(self._encode, itertools.chain(first, blocks)):
            self._dropped.add(lost)
            self._counts += ids
            if len(block.rows.dense) or self._ranks:
                yield block
        if not self._ranks:
            self.sum_up()

    def sum_up(self) -> None:
        """Sets `notes` and `id_counts`. Ranks must call it together, once all have finished."""
        dropped, counts = Dropped(self.source.titles()), np.zeros_like(self._counts)
        own: list[Any] = [vars(self._dropped), self._counts.tolist()]
        for lost, ids in self._ranks.all_gather(own) if self._ranks else [own]:
            dropped.add(Dropped(**lost))
            counts += np.array(ids, np.int64)
        self.id_counts = self._by_column(*counts.tolist())
        fate = "skipped" if self.labelled else MENDED
        absent = self.source.notes(self._parser.wanted)
        self.notes = dropped.notes(fate) + absent + self._unknown_notes()

    def _encode(self, make: Callable[[], Block]) -> tuple[EncodedBlock, Dropped, np.ndarray]:
        """The block, what it lost, and by id column how many ids were present and unknown."""
        block = make()
        parsed = self._parser.parse(block, self._spelling)
        columns = self.encoder.look_up(parsed.columns)
        tables = [columns.ids, *(rows[None] for rows in columns.lists())]
        counts = np.hstack([[(rows != 0).sum(1), (rows == UNKNOWN_ROW).sum(1)] for rows in tables])
        present, unknown = counts
        if self.source.is_delimited and self._parser.settings.decimal is None:
            self._refuse_thousands_points(block, columns.numbers)
        for column in np.flatnonzero((2 * unknown > present) & (unknown >= _TELLING_IDS)):
            self._refuse_respelled_ids(int(column), parsed)
        cells_kept = {name: self._keep(block, own) for name, own in self._kept.items()}
        kept = pa.table(cells_kept) if cells_kept else _NOTHING_KEPT
        kept = kept.take(parsed.rows) if len(kept) > len(parsed.rows) else kept
        encoded = EncodedBlock(parsed.columns, self.encoder.assemble(columns, parsed.shared), kept)
        return encoded, parsed.dropped, counts

    def _keep(self, block: Block, name: str) -> pa.Array:
        """In the files' own type or, where they differ, as text, so that `0030` is never 30."""
        kind, *others = self.source.types(name) or [pa.string()]
        if others or kind in (pa.string(), pa.string_view()):
            return cells.as_written(block.table[name], self._parser.settings.list_separator)
        column = block.table[name]
        return column if column.type == kind else pa.nulls(len(column), kind)

    def _refuse_thousands_points(self, block: Block, numbers: np.ndarray) -> None:
        """In a column that held only whole numbers in training, `1.369` is likely 1369."""
        for n in np.flatnonzero((numbers > np.floor(numbers)).any(axis=1)):
            if (scale := self.encoder.scales[n]).whole:
                text = cells.as_written(block.table[self._spelling[scale.name]], "")
                pointed = pc.ascii_trim_whitespace(text.filter(pc.match_substring(text, ".")))
                if pc.all(pc.match_substring_regex(pointed, cells.THOUSANDS_POINTS)).as_py():
                    value = pointed[0].as_py()
                    raise DlrmError(thousands_problem(self.source.name, scale.name, value))

    def _refuse_respelled_ids(self, column: int, parsed: Parsed) -> None:
        if column in self._spelled_alike:
            return
        # One user beside many candidates is one id, however often it is repeated.
        if len(words := pc.unique(parsed.text_of(column)[:500])) > 1:
            name, table = [*self.encoder.id_columns.items()][column]
            known = set(self.encoder.vocabularies.entries(table).text[:5000].to_pylist())
            are_lists = column >= len(parsed.columns.ids)
            if advice := respelling(set(words.to_pylist()) - known, known, are_lists):
                raise DlrmError(f"{self.source.name}, column {name!r}: {advice}")
            self._spelled_alike.add(column)

    def _by_column(self, present: list[int], unknown: list[int]) -> dict[str, IdCount]:
        encoder = self.encoder
        columns = {*encoder.settings.categorical, *encoder.settings.list_columns()}
        counts = zip(encoder.id_columns.items(), unknown, present, strict=True)
        return {
            name: IdCount(part, whole)
            for (name, table), part, whole in counts
            if name in columns and not encoder.vocabularies.tables[table].hashed
        }

    def _unknown_notes(self) -> list[str]:
        counts = self.id_counts
        if not (total := sum(part for part, _ in counts.values())):
            return []
        share = total / sum(whole for _, whole in counts.values())
        notes = [f"{total:,} ids ({share:.1%}) were unseen or rare in training"]
        mostly = [f"{name} ({a / b:.0%})" for name, (a, b) in counts.items() if 2 * a > b]
        return notes + [f"warning: most ids are unknown in {brief(mostly)}"] * bool(mostly)
