"""A part is one file, parsed and on disk. Parsing is most of the work, so a rerun keeps these."""

import hashlib
import json
import shutil
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from tqdm import tqdm

from dlrm.config import DataConfig
from dlrm.data import cells
from dlrm.data.blocks import Block, Dropped, Source
from dlrm.data.manifest import FORMAT_VERSION, read_manifest, write_manifest
from dlrm.data.parsing import BadValueError, Parsed, Parser, id_tables
from dlrm.data.threads import map_ahead
from dlrm.data.vocabulary import Dictionary, Entries


class DoubtError(Exception):
    """Later rows do not look like those that the roles were guessed from."""


class Coded(NamedTuple):
    """Like `Parsed`, with each id as its place in the part's dictionary, or its hashed row."""

    labels: np.ndarray
    weights: np.ndarray
    """Empty without a weight column."""
    numbers: np.ndarray
    seconds: np.ndarray
    singles: np.ndarray
    lengths: np.ndarray
    """[list columns, rows]."""
    items: np.ndarray
    """One list column after another."""

    def by_table(self) -> list[tuple[np.ndarray | None, np.ndarray]]:
        """Each id table's bag lengths, where it has them, and its ids."""
        items = np.split(self.items, np.cumsum(self.lengths.sum(axis=1)))
        return [*((None, ids) for ids in self.singles), *zip(self.lengths, items, strict=False)]


class Part:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        content = read_manifest(folder / "part.json")
        self.rows: int = content["rows"]
        self.tables: list[str] = content["tables"]
        self.sizes: list[int] = content["sizes"]
        """How many distinct ids each table's dictionary holds."""
        self.times: list[list[float] | None] = content["times"]
        """Each timestamp column's range, where it never goes backwards."""
        self.dropped = Dropped(**content["dropped"])
        self.bytes: int = content["bytes"]
        """As written. Parts are not flushed to disk, so a power cut may leave less."""
        self._blocks: int = content["blocks"]

    def blocks(self) -> Iterator[Coded]:
        with (self.folder / "blocks").open("rb") as file:
            for _ in range(self._blocks):
                yield Coded(*(np.load(file) for _ in Coded._fields))

    def entries(self, table: str) -> Entries:
        with pa.memory_map(str(self.folder / "ids.arrow")) as file:
            keys, text = pa.ipc.open_file(file).get_batch(self.tables.index(table)).columns
        return Entries(keys.to_numpy().copy(), text)


def signature(*facts: Any) -> str:
    return hashlib.sha256(json.dumps([FORMAT_VERSION, *facts]).encode()).hexdigest()[:32]


def file_identity(path: Path) -> list[Any]:
    status = path.stat()
    return [str(path.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def make_part(
    source: Source, settings: DataConfig, hashed: Mapping[str, int], doubted: set[str], work: Path
) -> Part:
    """Parses the file, unless that was done before. `doubted` columns are watched for surprises."""
    reading = settings.model_dump(mode="json", exclude={"train", "valid"})
    folder = work / signature(file_identity(Path(source.name)), reading, hashed)
    if (folder / "part.json").exists() and (part := Part(folder)).bytes == _bytes_in(folder):
        return part
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    coder = _Coder(source, settings, hashed, doubted)
    dropped, rows, blocks = Dropped(), 0, 0
    times: list[list[float] | None] = [[] for _ in settings.timestamps]
    with (
        (folder / "blocks").open("wb") as file,
        tqdm(
            desc=Path(source.name).name, unit=" rows", unit_scale=True, disable=None, leave=False
        ) as bar,
    ):
        jobs = source.blocks(list(coder.parser.spelling.values()))
        for coded, lost in map_ahead(coder.code, jobs):
            for array in coded:
                np.save(file, array)
            dropped.add(lost)
            times = [_extend(*pair) for pair in zip(times, coded.seconds, strict=True)]
            rows, blocks = rows + len(coded.labels), blocks + 1
            bar.update(len(coded.labels))
    sizes = coder.save_dictionaries(folder / "ids.arrow")
    content: dict[str, Any] = {
        "rows": rows,
        "blocks": blocks,
        "tables": coder.tables,
        "sizes": sizes,
    }
    content |= {"times": times, "dropped": asdict(dropped), "bytes": _bytes_in(folder)}
    write_manifest(folder / "part.json", content)
    return Part(folder)


def _bytes_in(folder: Path) -> int:
    return sum((folder / name).stat().st_size for name in ("blocks", "ids.arrow"))


def _extend(span: list[float] | None, seconds: np.ndarray) -> list[float] | None:
    times = np.concatenate([span or [], seconds[~np.isnan(seconds)]])
    if span is None or (np.diff(times) < 0).any():
        return None
    return [*times[:1].tolist(), *times[-1:].tolist()]


class _Coder:
    def __init__(
        self, source: Source, settings: DataConfig, hashed: Mapping[str, int], doubted: set[str]
    ) -> None:
        self.parser = Parser(settings, source.name, source.columns, labelled=True)
        self.settings, self.hashed, self.doubted = settings, hashed, doubted
        self.tables = list(id_tables(settings))
        self.dictionaries = {table: Dictionary() for table in self.tables}

    def code(self, make_block: Callable[[], Block]) -> tuple[Coded, Dropped]:
        parsed, block = self._parse(make_block())
        assert parsed.labels is not None
        rows, (keys, text) = len(parsed.labels), parsed.singles
        singles = np.empty(keys.shape, np.int32)
        for n, table in enumerate(self.tables[: len(keys)]):
            singles[n] = self._code_ids(table, keys[n], text.slice(n * rows, rows))
        lists = zip(self.settings.lists, parsed.bags, strict=True)
        items = [self._code_ids(table, *ids) for table, (_, ids) in lists]
        coded = Coded(
            parsed.labels,
            np.empty(0, np.float32) if parsed.weights is None else parsed.weights,
            parsed.numbers,
            parsed.seconds,
            singles,
            np.array([lengths for lengths, _ in parsed.bags], np.int32).reshape(len(items), rows),
            np.concatenate([np.empty(0, np.int32), *items]),
        )
        return coded, block.dropped

    def save_dictionaries(self, path: Path) -> list[int]:
        schema, sizes = pa.schema({"key": pa.uint64(), "id": pa.large_string()}), []
        with pa.ipc.new_file(str(path), schema) as file:
            for table in self.tables:
                entries = self.dictionaries.pop(table).entries()
                file.write_batch(pa.record_batch(list(entries), schema=schema))
                sizes.append(len(entries.keys))
        return sizes

    def _parse(self, block: Block) -> tuple[Parsed, Block]:
        if not self.doubted:
            return self.parser.parse(block)
        try:
            parsed = self.parser.parse_strictly(block)
        except BadValueError as error:
            if error.column in self.doubted:
                raise DoubtError from None
            parsed, block = self.parser.parse(block)
        data, offsets = cells.buffers(parsed.singles.text)
        separator, rows = self.settings.list_separator.encode(), len(block.table)
        for n, name in enumerate(self.settings.categorical):
            text = data[offsets[n * rows] : offsets[(n + 1) * rows]]
            if name in self.doubted and separator in text.tobytes():
                raise DoubtError
        for name, numbers in zip(self.settings.numeric, parsed.numbers, strict=True):
            if name in self.doubted and (np.abs(numbers) > 1e15).any():
                raise DoubtError
        return parsed, block

    def _code_ids(self, table: str, keys: np.ndarray, text: pa.Array) -> np.ndarray:
        from dlrm.kernels import ids

        if table not in self.hashed:
            return self.dictionaries[table].add(keys, text)
        rows = np.empty(len(keys), np.int32)
        ids.hashed_rows(keys, self.hashed[table], rows)
        return rows
