"""Parsed rows on disk, in parts of whole files. A rerun keeps these, being most of the work."""

import functools
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from tqdm import tqdm

from dlrm.config import DataConfig
from dlrm.data.encode.columns import Columns
from dlrm.data.encode.encoder import Encoder
from dlrm.data.encode.history import row_hashes
from dlrm.data.encode.parser import Dropped, Parsed, Parser, id_columns, id_tables
from dlrm.data.encode.vocabulary import Dictionary
from dlrm.data.manifest import read_manifest, signature, write_manifest
from dlrm.data.read.block import Block
from dlrm.data.read.files import File
from dlrm.data.read.source import Source
from dlrm.data.schema.column_parsers import buffers
from dlrm.data.schema.infer import stated_columns, with_date_orders
from dlrm.data.threads import map_ahead
from dlrm.durable import checksum, remove
from dlrm.formats import FORMAT

PART_BYTES = 64 << 20
_FILES = ("columns", "hashes", "ids")
_ENTRY = pa.schema({"key": pa.uint64(), "id": pa.large_string()})

ParsedBlock = tuple[Columns, np.ndarray, Dropped]
"""With its rows' hashes."""
Reconsider = Callable[[str, Block], None]


@dataclass
class Log:
    """Some files' parsed rows, with each id as its place in a dictionary, or its hashed row."""

    folder: Path
    rows: int = 0
    dropped: Dropped = field(default_factory=Dropped)
    times: list[list[float] | None] = field(default_factory=list)
    """Each timestamp column's range, where it never goes backwards."""
    parts: list[tuple[str, int]] = field(default_factory=list)
    """Each one's folder, and its number of blocks."""

    def blocks(self) -> Iterator[Columns]:
        arrays = self._arrays("columns", len(Columns._fields))
        return (Columns(*block) for block in arrays)

    def labelled_hashes(self, limit: int) -> list[np.ndarray]:
        """The hashes below `limit`, and those rows' labels."""
        blocks = ([h[h < limit], labels[..., h < limit]] for h, labels in self._arrays("hashes", 2))
        return [np.concatenate(arrays, axis=-1) for arrays in zip(*blocks, strict=True)]

    def labels(self, line: int) -> Iterator[np.ndarray]:
        """One label's values, less the missing ones."""
        blocks = (np.atleast_2d(labels)[line] for _, labels in self._arrays("hashes", 2))
        return (values[~np.isnan(values)] for values in blocks)

    def hashes(self) -> Iterator[np.ndarray]:
        return (hashes for hashes, _ in self._arrays("hashes", 2))

    def _arrays(self, name: str, count: int) -> Iterator[list[np.ndarray]]:
        for part, blocks in self.parts:
            with (self.folder / part / name).open("rb") as file:
                for _ in range(blocks):
                    yield [np.load(file) for _ in range(count)]


class Spill:
    """Parses files into `folder`, and numbers their ids. A `base`'s ids come first, by row."""

    def __init__(
        self,
        folder: Path,
        settings: DataConfig,
        hashed: Mapping[str, int],
        unhashed: Sequence[str],
        base: Encoder | None,
    ) -> None:
        self.folder, self.settings, self.unhashed = folder, settings, unhashed
        sequences = settings.sequences.items()
        self.hashed = {**hashed, **{name: hashed[of] for name, of in sequences if of in hashed}}
        dictionaries = [Dictionary() for _ in id_tables(settings)]
        for table, dictionary in enumerate(dictionaries if base else []):
            assert base
            dictionary.add(*base.vocabularies.entries(table))
        self.tables = list(id_columns(settings))
        """A sequence counts as one, but shares another's dictionary."""
        self.dictionaries = [dictionaries[table] for table in id_columns(settings).values()]
        self._used: set[Path] = set()
        sources = [*settings.number_columns(), *settings.timestamps, *id_tables(settings).values()]
        sources += settings.sequences
        self._in_hashes = [name not in unhashed for name in sources]
        keys = settings.model_dump(mode="json", exclude={"train", "valid"})
        self._signature = signature(FORMAT, keys, hashed, unhashed, base and base.digest().hex())

    def add(self, source: Source, reconsider: Reconsider | None = None) -> Log:
        """`reconsider` hears of surprising cells, where the settings came from a sample."""
        settings, parts = with_date_orders(self.settings, source), source.parts(PART_BYTES)
        parse, log = self._parser(settings, source, reconsider), self._empty_log(source.titles())
        self.offer(parts, settings)
        with tqdm(unit=" rows", unit_scale=True, disable=None, leave=False) as bar:
            for number, part in enumerate(parts):
                self._signature = signature(self._signature, [version(f) for f, _ in part.inputs])
                self._used.add(folder := self.folder / self._signature)
                if restored := self.restore(folder):
                    log = restored
                    continue
                # Ids get their places in the order that threads meet them, so later parts are void.
                for stale in {folder} | set(self.folder.glob("*")) - self._used:
                    remove(stale)
                sizes = list(map(len, self.dictionaries))
                _write(folder, self.parsed_elsewhere(number) or parse(part), log, bar.update)
                if part is not parts[-1]:
                    self._keep(folder, sizes, log)
        return log

    def parse_alone(self, source: Source, reconsider: Reconsider) -> None:
        """Leaves one part in `folder / "part"`, for another spill to `restore`."""
        log, blocks = (
            self._empty_log(Counter()),
            self._parser(self.settings, source, reconsider)(source),
        )
        _write(self.folder / "part", blocks, log, lambda _: None)
        self._keep(self.folder / "part", [0] * len(self.tables), log)

    def offer(self, parts: Sequence[Source], settings: DataConfig) -> None:
        """For a spill that has helpers, as is `parsed_elsewhere`."""

    def parsed_elsewhere(self, number: int) -> Iterator[ParsedBlock] | None:
        return None

    def _empty_log(self, titles: Counter[str]) -> Log:
        return Log(
            self.folder, dropped=Dropped(titles), times=[[] for _ in self.settings.timestamps]
        )

    def _parser(
        self, settings: DataConfig, source: Source, reconsider: Reconsider | None
    ) -> Callable[[Source], Iterator[ParsedBlock]]:
        parser = Parser(settings, labelled=True, with_users=True)
        spelling = source.match(parser.wanted, in_each_file=settings.labels)
        source.refuse_renamed(parser.wanted, stated_columns(settings))
        code = functools.partial(self._code, parser, spelling, reconsider)
        return lambda part: map_ahead(code, part.blocks([*spelling.values()]))

    def keys(self, table: int, places: np.ndarray) -> np.ndarray:
        """The keys of a table's ids. A hashed table's are lost, and read as missing."""
        if self.tables[table] in self.hashed:
            return np.zeros(len(places), np.uint64)
        return self.dictionaries[table].keys[places]

    def _code(
        self,
        parser: Parser,
        spelling: Mapping[str, str],
        reconsider: Reconsider | None,
        make_block: Callable[[], Block],
    ) -> ParsedBlock:
        from dlrm.kernels import ids

        def number(table: int, keys: np.ndarray, out: np.ndarray) -> None:
            if size := self.hashed.get(self.tables[table]):
                ids.hashed_rows(keys, size, out)
            else:
                out[:] = self.dictionaries[table].add(keys, parsed.text_of(table))

        block = make_block()
        parsed = parser.parse(block, spelling, lambda name: reconsider and reconsider(name, block))
        if reconsider:
            for name in self._surprises(parsed):
                reconsider(name, block)
        hashes = row_hashes(parsed.columns, self._in_hashes)
        return parsed.columns.renumbered(number), hashes, parsed.dropped

    def _surprises(self, parsed: Parsed) -> Iterator[str]:
        """The id columns that hold lists, and the numeric ones that hold what must be ids."""
        for table, name in enumerate(self.settings.categorical):
            data, offsets = buffers(parsed.text_of(table))
            if self.settings.list_separator.encode() in data[offsets[0] : offsets[-1]].tobytes():
                yield name
        numbers = parsed.columns.numbers[: len(self.settings.numeric)]
        for n in np.flatnonzero((np.abs(numbers) > 1e15).any(axis=1)):
            yield self.settings.numeric[n]

    def _keep(self, folder: Path, sizes: list[int], log: Log) -> None:
        """Adds what a rerun needs. Parts are not flushed to disk, so it must check them."""
        with pa.ipc.new_file(str(folder / "ids"), _ENTRY) as file:
            for dictionary, size in zip(self.dictionaries, sizes, strict=True):
                file.write_batch(pa.record_batch([*dictionary.entries(size)], schema=_ENTRY))
        content = vars(log) | {"folder": None, "dropped": vars(log.dropped)}
        write_manifest(folder / "part.json", {"log": content, "check": _check(folder)})

    def restore(self, folder: Path) -> Log | None:
        if not (folder / "part.json").exists():
            return None
        content = read_manifest(folder / "part.json")
        if content["check"] != _check(folder):
            return None
        log = content["log"]
        with pa.memory_map(str(folder / "ids")) as file:
            reader = pa.ipc.open_file(file)
            for table, dictionary in enumerate(self.dictionaries):
                keys, text = reader.get_batch(table).columns
                dictionary.add(keys.to_numpy().copy(), text)
        return Log(**log | {"folder": self.folder, "dropped": Dropped(**log["dropped"])})


def version(file: File) -> list[Any]:
    return [file.identity, file.size, *file.changed]


def _check(folder: Path) -> str:
    return signature([checksum(folder / name) for name in _FILES])


def _write(
    folder: Path, blocks: Iterator[ParsedBlock], log: Log, on_rows: Callable[[int], object]
) -> None:
    folder.mkdir(parents=True)
    count = 0
    with (folder / "columns").open("wb") as file, (folder / "hashes").open("wb") as hash_file:
        for columns, hashes, dropped in blocks:
            for array in columns:
                np.save(file, array)
            np.save(hash_file, hashes)
            np.save(hash_file, columns.labels)
            count += 1
            log.rows += len(hashes)
            log.dropped.add(dropped)
            log.times = [_extend(*pair) for pair in zip(log.times, columns.seconds, strict=True)]
            on_rows(len(hashes))
    log.parts.append((folder.name, count))


def _extend(span: list[float] | None, seconds: np.ndarray) -> list[float] | None:
    times = np.concatenate([span or [], seconds[~np.isnan(seconds)]])
    if span is None or (np.diff(times) < 0).any():
        return None
    return [*times[:1].tolist(), *times[-1:].tolist()]
