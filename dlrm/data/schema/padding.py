"""Finds what a column's histories are padded with, as most training code needs them to be."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dlrm.config import DataConfig
from dlrm.data.schema import column_parsers as cells

_PAD = r"(?i)^((0+|-1)(\.0+)?|f{8}|[<\[]?pad[>\]]?)$"
_ROWS_SEEN, _LEAST_PADDED = 2000, 5
_NEARLY_ALL = 0.9


def find_padding(histories: pa.Array, marks: tuple[str, str], settings: DataConfig) -> str | None:
    """A usual pad, if it fills up lists of one length. A real id would turn up at any place."""
    some = histories[:: len(histories) // _ROWS_SEEN + 1]
    try:
        lengths, items = cells.as_lists(cells.without_printing(some), *marks)
        words = pc.utf8_trim_whitespace(
            (cells.as_hex if settings.hex_ids else cells.as_text)(items)
        )
    except cells.BadCellsError:  # The parser reports it, with its row.
        return None
    is_filled = pc.not_equal(words, "").to_numpy(zero_copy_only=False)
    lengths = cells.count_by_row(is_filled, lengths)
    length = int(np.bincount(lengths, minlength=1).argmax())
    is_full = lengths == length
    if length < 2 or is_full.mean() < _NEARLY_ALL:
        return None
    words = words.filter(is_filled).filter(is_full.repeat(lengths))
    for pad in pc.unique(words.filter(pc.match_substring_regex(words, _PAD))).to_pylist():
        is_pad = pc.equal(words, pad).to_numpy(zero_copy_only=False).reshape(-1, length)
        is_pad = is_pad[is_pad.any(axis=1)]
        for from_the_end in is_pad, is_pad[:, ::-1]:
            is_one_run = (from_the_end[:, :-1] >= from_the_end[:, 1:]).all(axis=1)
            repeats = np.count_nonzero(is_one_run & from_the_end[:, 1])
            if is_one_run.mean() >= _NEARLY_ALL and repeats >= _LEAST_PADDED:
                return str(pad)
    return None
