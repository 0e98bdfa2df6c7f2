"""Copies the vectors that a table starts from into the store, each after its id's key."""

import math
import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from dlrm.config import DataConfig
from dlrm.config.data import MAX_VECTOR_LENGTH, ColumnConfig
from dlrm.data.encode.parser import Parser
from dlrm.data.encode.vocabulary import Dictionary, Entries
from dlrm.data.read.source import Source
from dlrm.data.schema import column_parsers as cells
from dlrm.data.schema.guess import usual_length
from dlrm.errors import DlrmError

_ID, _VECTOR = "id", "embedding"
_BLOCK_VALUES = 1 << 22
_TRAINED_LENGTH = 0.5
"""About what trained rows reach. Much longer ones drown the other tables in the interaction."""


def vectors_path(folder: Path, settings: DataConfig, name: str) -> Path:
    return folder / f"{settings.pretrained().index(name)}.records"


def _record(width: int) -> np.dtype:
    return np.dtype([("key", "<u8"), ("vector", "<f4", (width,))])


def copy_vectors(name: str, settings: DataConfig, folder: Path) -> tuple[Entries, ColumnConfig]:
    """Writes the column's vectors into `folder`. Returns their ids, and the table's settings."""
    own = settings.own(name)
    source = Source.of(own.vectors, DataConfig(), [_ID, _VECTOR])
    spelling = source.match([_ID, _VECTOR])
    parser, ids, width, squares = None, Dictionary(), 0, 0.0
    with vectors_path(folder, settings, name).open("wb") as file:
        for make_block in source.blocks([*spelling.values()]):
            if not len((block := make_block()).places):
                continue
            if parser is None:
                width = usual_length(cells.plain(block.table[spelling[_VECTOR]]))[0]
                parser = _parser(name, settings, width)
            try:
                parsed = parser.parse(block, spelling)
            except DlrmError as error:
                raise DlrmError(str(error).partition(". To skip")[0]) from None
            keys, vectors, count = parsed.columns.ids[0], parsed.columns.numbers.T, len(ids)
            is_repeat = ids.add(keys, parsed.text[0]) != count + np.arange(len(keys))
            for problem, is_bad in (
                ("is missing", keys == 0),
                ("comes twice", is_repeat),
                ("has a vector that is missing or not finite", ~np.isfinite(vectors).all(axis=1)),
            ):
                if is_bad.any():
                    row = int(is_bad.argmax())
                    word = parsed.text[0][row].as_py()
                    raise DlrmError(f"{block.where(block.places[row])}: the id {word!r} {problem}")
            file.write(np.rec.fromarrays([keys, vectors], _record(width)).tobytes())
            squares += np.square(vectors, dtype=np.float64).sum()
        file.flush()
        os.fsync(file.fileno())
    if parser is None:
        raise DlrmError(f"{source.name} has no vectors")
    shrink = _TRAINED_LENGTH / max(math.sqrt(squares / len(ids)), _TRAINED_LENGTH)
    scale = own.scale or float(f"{shrink:.3g}")  # Rounded, so that every host finds the same.
    return ids.entries(), ColumnConfig(dim=width, scale=scale)


def read_vectors(path: Path, width: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The keys and vectors that `copy_vectors` wrote, some at a time."""
    with path.open("rb") as file:
        while len(records := np.fromfile(file, _record(width), _BLOCK_VALUES // width)):
            yield records["key"].copy(), records["vector"].copy()


def _parser(name: str, settings: DataConfig, width: int) -> Parser:
    own = settings.own(name)
    if not 0 < width <= MAX_VECTOR_LENGTH:
        raise DlrmError(
            f"{own.vectors}, column {_VECTOR!r}: a vector takes 1 to {MAX_VECTOR_LENGTH:,} "
            f"numbers, not {width:,}"
        )
    if own.dim not in (None, width):
        raise DlrmError(
            f"the table of {name!r} has dim={own.dim}, but the vectors in {own.vectors} have "
            f"{width} values. Only a run from scratch, with dim left out, takes a file's width"
        )
    form = DataConfig(
        categorical=[_ID],
        vector_columns=[_VECTOR],
        hex_ids=settings.hex_ids and name in settings.categorical,
        overrides={_VECTOR: ColumnConfig(vector_length=width)},
    )
    return Parser(form, labelled=False)
