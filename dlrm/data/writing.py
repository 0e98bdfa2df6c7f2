"""The last step of preparing: encodes the parsed parts into the store's arrays."""

import functools
from collections.abc import Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np

from dlrm.data.encoder import Encoder
from dlrm.data.parts import Coded, Part
from dlrm.data.rows import Rows
from dlrm.data.split import Sorted, Split
from dlrm.data.store import RowsWriter
from dlrm.data.threads import map_ahead


def write_rows(
    out: Path, encoder: Encoder, split: Split, valid_parts: Sequence[Part]
) -> dict[str, Any]:
    jobs = [(part, split.blocks(n)) for n, part in enumerate(split.parts)]
    jobs += [(part, map(_all_valid, part.blocks())) for part in valid_parts]
    with closing(RowsWriter(out / "train")) as train, closing(RowsWriter(out / "valid")) as valid:

        def write(pair: tuple[Rows, Rows]) -> None:
            train.write(pair[0])
            valid.write(pair[1])

        for part, blocks in jobs:
            encode = functools.partial(_encode, encoder, _row_maps(encoder, part))
            list(map_ahead(write, map_ahead(encode, blocks), threads=1))
        return {"train": train.finish(), "valid": valid.finish()}


def _all_valid(coded: Coded) -> Sorted:
    every = np.ones(len(coded.labels), bool)
    return Sorted(coded, np.arange(len(every)), ~every, every)


def _row_maps(encoder: Encoder, part: Part) -> dict[int, np.ndarray | None]:
    """For each of the part's tables that was kept, the row of each id in its dictionary."""
    lookup, place = encoder.vocabularies, {name: n for n, name in enumerate(part.tables)}
    return {
        place[name]: None if hashed else lookup.rows(part.entries(name).keys[None], n)[0]
        for n, (name, _, hashed, _) in enumerate(lookup.tables)
    }


def _encode(
    encoder: Encoder, row_maps: Mapping[int, np.ndarray | None], block: Sorted
) -> tuple[Rows, Rows]:
    coded, singles, bags = block.coded, [], []
    tables = coded.by_table()
    for n, row_of in row_maps.items():
        lengths, codes = tables[n]
        found = codes if row_of is None else row_of.take(codes)
        if lengths is None:
            singles.append(found)
        else:
            bags.append((lengths, found))
    stacked = np.array(singles, np.int32).reshape(len(singles), len(coded.labels))
    rows = encoder.assemble(coded.numbers, coded.seconds, stacked, bags)
    weights = coded.weights if encoder.settings.weight else None
    rows = rows._replace(labels=coded.labels, weights=weights)
    return rows.take(np.flatnonzero(block.train)), rows.take(np.flatnonzero(block.valid))
