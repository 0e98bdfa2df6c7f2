"""Numba kernels for encoding: hashing ids, finding their rows, bucketing numbers, moving bags.

Text is Arrow's layout: cell `i` is `data[offsets[i]:offsets[i + 1]]`. A dictionary is `known`, its
keys in order of arrival, and `slots`, an open-addressing index of positions counted from 1.
"""

import math

import numpy as np
from numba import njit, uint64

from dlrm.kernels.jit import cached

MISSING_KEY, INEXACT_KEY = 0, 1
MISSING_ROW, UNKNOWN_ROW = 0, 1

_kernel = cached(njit, nogil=True, error_model="numpy")
_inline = njit(forceinline=True, _nrt=False)  # Counting references would cost more than the work.
_SPACE, _PLUS, _MINUS, _DOT, _ZERO, _NINE, _E = b" +-.09e"
_TRUE, _FALSE = tuple(b"true"), tuple(b"false")
_LOWER_CASE = 0x20
_LARGEST = float(np.finfo(np.float32).max)


@_inline
def _digits_value(data: np.ndarray, start: int, stop: int, dots: int) -> float:
    """The digits' magnitude, or -1 where there is more than a sign, digits and `dots` dots."""
    start += data[start] == _MINUS
    value = 0.0 if start < stop else -1.0
    for i in range(start, stop):
        byte = data[i]
        if byte == _DOT and dots:
            dots -= 1
        elif _ZERO <= byte <= _NINE:
            value = value * 10 + (byte - _ZERO)
        else:
            return -1.0
    return value


@_inline
def _spells(data: np.ndarray, start: int, word: tuple[int, ...]) -> bool:
    same = True
    for i in range(len(word)):
        same &= data[start + i] | _LOWER_CASE == word[i]
    return same


@_inline
def _tidy(data: np.ndarray, start: int, stop: int) -> tuple[int, int, int, bool]:
    """A cell's id: its span, a mask for its bytes, and whether it went through too small a float.

    Spaces around it and a whole number's `.0` are dropped. `True` and `FALSE` are lower-cased.
    """
    while start < stop and data[uint64(start)] <= _SPACE:
        start += 1
    while start < stop and data[uint64(stop - 1)] <= _SPACE:
        stop -= 1
    size = stop - start
    if (
        size
        and data[uint64(stop - 1)] | _LOWER_CASE == _E
        and (
            (size == 4 and _spells(data, start, _TRUE))
            or (size == 5 and _spells(data, start, _FALSE))
        )
    ):
        return start, stop, _LOWER_CASE, False
    if size > 4 and data[uint64(stop - 3)] == _PLUS and data[stop - 4] | _LOWER_CASE == _E:
        return start, stop, 0, _digits_value(data, start, stop - 4, 1) >= 0
    dot = stop - 1
    while dot > start and data[uint64(dot)] == _ZERO:
        dot -= 1
    if start < dot < stop - 1 and data[dot] == _DOT:
        value = _digits_value(data, start, dot, 0)
        if value >= 0:
            return start, dot, 0, value >= 2.0**53
    return start, stop, 0, False


@_inline
def _mix(key: int) -> int:
    """MurmurHash3's finalizer."""
    key = (key ^ (key >> uint64(33))) * uint64(0xFF51AFD7ED558CCD)
    key = (key ^ (key >> uint64(33))) * uint64(0xC4CEB9FE1A85EC53)
    return key ^ (key >> uint64(33))


@_inline
def _uniform(stream: int, number: int) -> float:
    bits = _mix(uint64(stream) + uint64(number) * uint64(0x9E3779B97F4A7C15))
    return np.int64(bits >> uint64(11)) * 2.0**-53


@_kernel
def draw(stream: int, numbers: np.ndarray) -> np.ndarray:
    """A value in [0, 1) for each number. NumPy's draws may change with its version."""
    values = np.empty(len(numbers))
    for i, number in enumerate(numbers):
        values[i] = _uniform(stream, number)
    return values


@_kernel
def shuffle(stream: int, values: np.ndarray) -> None:
    for i in range(len(values)):
        other = uint64(np.int64(_uniform(stream, i) * (i + 1)))
        values[i], values[other] = values[other], values[i]


@_kernel
def hash_cells(data: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """Each cell's key: 64-bit FNV-1a of its id, mixed."""
    keys = np.empty(len(offsets) - 1, np.uint64)
    for cell in range(len(keys)):
        start, stop, mask, inexact = _tidy(data, np.int64(offsets[cell]), offsets[cell + 1] + 0)
        key = uint64(0xCBF29CE484222325)
        for i in range(start, stop):
            key = (key ^ uint64(data[uint64(i)] | mask)) * uint64(0x100000001B3)
        keys[cell] = uint64(MISSING_KEY) if start == stop else max(_mix(key), uint64(2))
        if inexact:
            keys[cell] = INEXACT_KEY
    return keys


@_kernel
def copy_ids(
    data: np.ndarray, offsets: np.ndarray, cells: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The text that `hash_cells` hashed for each of `cells`, as data and offsets."""
    room = 0
    for cell in cells:
        room += offsets[cell + 1] - offsets[cell]
    text, ends = np.empty(room, np.uint8), np.zeros(len(cells) + 1, np.int64)
    for n, cell in enumerate(cells):
        start, stop, mask, _ = _tidy(data, np.int64(offsets[cell]), offsets[cell + 1] + 0)
        for i in range(stop - start):
            text[ends[n] + i] = data[start + i] | mask
        ends[n + 1] = ends[n] + stop - start
    return text, ends


@_inline
def _slot_of(key: int, slots: np.ndarray, known: np.ndarray) -> int:
    """The slot that holds `key`, or the empty one where it belongs."""
    mask = uint64(len(slots) - 1)
    slot = key & mask
    while slots[slot] and known[uint64(slots[slot] - 1)] != key:
        slot = (slot + uint64(1)) & mask
    return slot


@_kernel
def insert(
    keys: np.ndarray, slots: np.ndarray, known: np.ndarray, count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Adds `keys` to a dictionary of `count` that has room for them all.

    Returns each key's position in it, and where in `keys` the new ones first stood.
    """
    positions, firsts = np.empty(len(keys), np.int32), np.empty(len(keys), np.int64)
    added = 0
    for i, key in enumerate(keys):
        slot = _slot_of(key, slots, known)
        if not slots[slot]:
            known[count + added], firsts[added] = key, i
            added += 1
            slots[slot] = count + added
        positions[i] = slots[slot] - 1
    return positions, firsts[:added]


@_kernel
def hashed_rows(keys: np.ndarray, size: int, rows: np.ndarray) -> None:
    """Fills `rows` for a hashed table, whose first row is for missing ids."""
    for i, key in enumerate(keys):
        absent = key == MISSING_KEY or size == 1
        rows[i] = MISSING_ROW if absent else np.int64(key % uint64(size - 1)) + 1


@_kernel
def find_rows(
    keys: np.ndarray, spans: np.ndarray, all_slots: np.ndarray, all_known: np.ndarray
) -> np.ndarray:
    """The rows of `keys` [tables, cells]. `spans` [tables, 5] holds each table's size, and where
    its slots and its keys start and stop. A table without slots is hashed."""
    rows = np.empty(keys.shape, np.int32)
    for table in range(len(keys)):
        span = spans[table]
        slots, known = all_slots[span[1] : span[2]], all_known[span[3] : span[4]]
        if not len(slots):
            hashed_rows(keys[table], span[0], rows[table])
            continue
        for i, key in enumerate(keys[table]):
            # An empty slot holds 0, which lands on UNKNOWN_ROW.
            row = slots[_slot_of(key, slots, known)] + UNKNOWN_ROW
            rows[table, i] = MISSING_ROW if key == MISSING_KEY else row
    return rows


@_kernel
def tally(positions: np.ndarray, sides: np.ndarray, counts: np.ndarray) -> None:
    """Counts each position in its side's column of `counts`. A side of -1 is not counted."""
    for i, position in enumerate(positions):
        counts[uint64(position), uint64(max(sides[i], 0))] += sides[i] >= 0


@_kernel
def scale_numbers(values: np.ndarray, settings: np.ndarray) -> np.ndarray:
    """Dense values for `values` [columns, cells]: 0 for NaN, and never infinite.

    A column's `settings` are its floor, whether to take logarithms, its center, spread and limit.
    """
    dense = np.empty(values.shape, np.float32)
    for column in range(len(values)):
        floor, logged, center, spread, limit = settings[column]
        for i, raw in enumerate(values[column]):
            value = min(max(floor, 0.0 if np.isnan(raw) else raw), _LARGEST)
            if logged:
                value = math.copysign(math.log(1 + abs(value)), value)
            value = min(max((value - center) / spread, -limit), limit)
            dense[column, i] = 0 if np.isnan(raw) else value
    return dense


@_kernel
def bucket_rows(values: np.ndarray, edges: np.ndarray) -> np.ndarray:
    """For `values` [columns, cells], 1 + how many of the column's edges lie at or below each.

    `edges` is [columns, a power of two], sorted, and ends in NaN. A NaN value is missing.
    """
    rows = np.ones(values.shape, np.int32)
    for column in range(len(values)):
        cells, limits, found = values[column], edges[column], rows[column]
        step = len(limits) // 2
        while step:  # One step of every cell's binary search at a time: no cell waits for another.
            for i in range(len(cells)):
                found[i] += step * (limits[uint64(found[i] + step - 2)] <= cells[i])
            step //= 2
        for i in range(len(cells)):
            found[i] = MISSING_ROW if np.isnan(cells[i]) else found[i]
    return rows


@_kernel
def gather(source: np.ndarray, places: np.ndarray, out: np.ndarray) -> None:
    """`source.take(places, out=out)`, without widening and checking each place."""
    for i, place in enumerate(places):
        out[i] = source[uint64(place)]


@_kernel
def pad_left(items: np.ndarray, lengths: np.ndarray, width: int) -> np.ndarray:
    """[lists, width]: the last items of lists that lie end to end, with -1 before them."""
    out, end = np.full((len(lengths), width), -1, np.int32), 0
    for row, length in enumerate(lengths):
        end += length
        for i in range(1, min(length, width) + 1):
            out[row, uint64(width - i)] = items[uint64(end - i)]
    return out


@_kernel
def gather_runs(source: np.ndarray, starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """`lengths[i]` values from `source[starts[i]:]` for each run, end to end."""
    out, write = np.empty(lengths.sum(), source.dtype), 0
    for run, length in enumerate(lengths):
        read = starts[run]
        for i in range(length):
            out[uint64(write + i)] = source[uint64(read + i)]
        write += length
    return out
