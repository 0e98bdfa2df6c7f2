"""Reads JSON Lines. Every value becomes text, since one key may hold any type."""

import io
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from dlrm.config import DataConfig
from dlrm.data.read import text
from dlrm.data.read.block import Block, Chunk, text_schema
from dlrm.data.read.files import File
from dlrm.data.read.frames import merge_spellings, to_table
from dlrm.data.read.names import check_width, fold

_SEARCHED_BYTES = 1 << 18
_OBJECT_KEY = re.compile(rb'"([^"]*)"\s*:\s*\{')
_decode = json.JSONDecoder(parse_int=str, parse_float=str).decode


@dataclass
class JsonLinesReader:
    encoding: str
    schema: pa.Schema
    maps: DataConfig | None = field(default=None, compare=False)
    """Settings that name just the columns which may map ids to weights, if any do."""
    dates: set[str] = field(default_factory=set, compare=False)
    """The keys whose text Arrow would turn into timestamps."""

    @classmethod
    def open(cls, file: File, settings: DataConfig, enough: Sequence[str]) -> "JsonLinesReader":
        """Any line may bring a new key, so the search ends early only once `enough` are found."""
        maps = {name: own for name, own in settings.overrides.items() if own.weights_mark}
        reader = cls(settings.encoding, pa.schema([]), DataConfig(overrides=maps) if maps else None)
        keys: dict[str, None] = {}
        for chunk in text.read_chunks(file, settings.encoding, _SEARCHED_BYTES):
            block = reader.parse([chunk])
            block.check_readable(settings.skip_bad_rows)
            keys |= dict.fromkeys(block.table.column_names)
            check_width(file.name, len(keys))
            if enough and set(map(fold, enough)) <= set(map(fold, keys)):
                break
        reader.schema = text_schema(list(keys))
        return reader

    def split(self, file: File, columns: Sequence[str]) -> Iterator[Chunk]:
        return text.read_chunks(file, self.encoding, text.CHUNK_BYTES)

    def parse(self, chunks: Sequence[Chunk]) -> Block:
        data = b"".join(chunk.content for chunk in chunks)
        block = Block(pa.table({}), chunks, np.arange(sum(chunk.length for chunk in chunks)))
        # Arrow would give every row a field for each id of any row.
        if self.maps and _holds_objects(data, self.maps):
            return _line_by_line(data, block, self.maps)
        try:
            table = self._read(data)
        except pa.ArrowInvalid:
            table = None
        if table is None or len(table) != len(block.places) or any(map(_is_lossy, table.columns)):
            return _line_by_line(data, block, DataConfig())
        cells = [c if pa.types.is_nested(c.type) else _as_text(c) for c in table.columns]
        block.table = merge_spellings(pa.table(cells, names=table.column_names))
        return block

    def _read(self, data: bytes) -> pa.Table:
        table = pyarrow.json.read_json(
            io.BytesIO(data),
            pyarrow.json.ReadOptions(use_threads=False, block_size=len(data) + 1),
            pyarrow.json.ParseOptions(explicit_schema=text_schema(sorted(self.dates))),
        )
        if dates := {key.name for key in table.schema if pa.types.is_timestamp(key.type)}:
            self.dates = self.dates | dates
            return self._read(data).select(table.column_names)
        return table


def _as_text(cells: pa.ChunkedArray) -> pa.ChunkedArray:
    """Arrow would write a whole number that stands among fractions as `1e+10`."""
    if pa.types.is_floating(cells.type):
        whole = pc.equal(cells, pc.floor(cells))
        integers = pc.if_else(whole, cells, 0).cast(pa.int64())
        return pc.if_else(whole, integers.cast(pa.string()), cells.cast(pa.string()))
    return cells.cast(pa.string())


def _is_lossy(cells: pa.ChunkedArray) -> bool:
    """Arrow rounds a 20-digit id to a float, and rewrites the dates in a list."""
    cells = pc.list_flatten(cells) if pa.types.is_list(cells.type) else cells
    if pa.types.is_floating(cells.type):
        return (pc.max(pc.abs(cells)).as_py() or 0) >= 2**53
    return pa.types.is_timestamp(cells.type)


def _holds_objects(data: bytes, maps: DataConfig) -> bool:
    keys = {fold(key.decode(errors="replace")) for key in set(_OBJECT_KEY.findall(data))}
    return not keys.isdisjoint(map(fold, maps.overrides))


def _line_by_line(data: bytes, block: Block, maps: DataConfig) -> Block:
    """For what Arrow cannot read: bad lines, huge numbers, and keys that change their type."""
    rows = {}
    for place, line in enumerate(data.splitlines()):
        try:
            row = _decode(line.decode())
        except (ValueError, RecursionError):
            row = None
        if isinstance(row, dict):
            rows[place] = row
        elif line.strip():
            block.unreadable[place] = f"{line.decode()[:80]!r} is not a JSON object on one line"
        else:
            block.passed_over["blank rows"] += 1
    check_width(block.where(0), len({key for row in rows.values() for key in row}))
    block.table, block.places = to_table(list(rows.values()), maps), np.array(list(rows), int)
    return block
