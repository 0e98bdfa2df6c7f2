"""Grouping bags by row: a parallel radix sort of keys that hold a row above a bag."""

import torch
from torch import Tensor

from dlrm.errors import DlrmError
from dlrm.kernels.cpu.buffers import empty, scratch
from dlrm.kernels.cpu.launch import (
    Kernel,
    Pointer,
    barrier,
    inlined,
    share,
    thread,
    thread_state,
    threads,
)
from dlrm.kernels.cpu.tables import bag_layout, bag_start
from dlrm.kernels.cpu.vectors import as_longs
from dlrm.kernels.interface import RowGroups

_MOST_DIGIT_BITS = 12
_TALLY = 2 << _MOST_DIGIT_BITS
"""A thread's counts of each digit, and then its next place for each."""


@inlined
def _sort_by_digit(
    out: Pointer, keys: Pointer, count: int, tallies: Pointer, shift: int, digits: int
) -> None:
    """One stable pass. Every thread counts its keys' digits, then moves them to their places."""
    counts = tallies + thread() * _TALLY
    places = counts + digits
    first, last = share(count)
    for digit in range(digits):
        counts[digit] = 0
    for k in range(first, last):
        counts[keys[k] >> shift & digits - 1] += 1
    barrier()
    place, me, team = 0, thread(), threads()
    for digit in range(digits):
        for other in range(team):
            if other == me:
                places[digit] = place
            place += tallies[other * _TALLY + digit]
    for k in range(first, last):
        key = keys[k]
        digit = key >> shift & digits - 1
        place = places[digit]
        out[place], places[digit] = key, place + 1
    barrier()


@Kernel
def _group(
    distinct: Pointer,
    starts: Pointer,
    members: Pointer,
    found: Pointer,
    memory: Pointer,
    rows: Pointer,
    offsets: Pointer,
    bags: int,
    bag_bits: int,
    row_bits: int,
    most_digit_bits: int,
) -> None:
    keys, padding = as_longs(memory), bag_start(offsets, 0)
    count = bag_start(offsets, bags) - padding
    spare, tallies = keys + count, keys + 2 * count
    first, last = share(bags)
    for bag in range(first, last):
        for k in range(bag_start(offsets, bag), bag_start(offsets, bag + 1)):
            keys[k - padding] = rows[k] << bag_bits | bag
    barrier()

    passes = (row_bits + most_digit_bits - 1) // most_digit_bits
    digit_bits = (row_bits + passes - 1) // passes
    for number in range(passes):
        _sort_by_digit(spare, keys, count, tallies, bag_bits + number * digit_bits, 1 << digit_bits)
        keys, spare = spare, keys

    # Each thread notes where groups start in its share, then learns how many came before.
    first, last = share(count)
    heads, groups = spare + first, 0
    previous = keys[first - 1] >> bag_bits if first else -1
    for k in range(first, last):
        row = keys[k] >> bag_bits
        members[k] = keys[k] & (1 << bag_bits) - 1
        heads[groups] = k
        groups += row != previous
        previous = row
    tallies[thread() * _TALLY] = groups
    barrier()
    before = 0
    for other in range(thread()):
        before += tallies[other * _TALLY]
    for number in range(groups):
        starts[before + number] = heads[number]
        distinct[before + number] = keys[heads[number]] >> bag_bits
    if thread() == threads() - 1:
        found[0], starts[before + groups] = before + groups, count


def group(rows: Tensor, offsets: Tensor | None, row_limit: int) -> RowGroups:
    count = rows.numel()
    offsets, bags = bag_layout(rows, offsets)
    bag_bits, row_bits = bags.bit_length(), max(row_limit.bit_length(), 1)
    if max(count, bags) >= 2**31 or bag_bits + row_bits > 63:
        raise DlrmError(
            f"a batch of {count:,} ids in {bags:,} bags is too large: use a smaller one"
        )
    distinct, found = empty(count, dtype=torch.int64), empty(dtype=torch.int64)
    starts, members = empty(count + 1, dtype=torch.int32), empty(count, dtype=torch.int32)
    team = torch.get_num_threads()
    memory = scratch(2 * (2 * count + team * _TALLY))
    # Each thread reads every other's counts, so many threads want short digits.
    most_digit_bits = min(max((count // team**2).bit_length(), 6), _MOST_DIGIT_BITS)
    _group(
        2 * count,
        *(distinct, starts, members, found, memory),
        *(rows.contiguous(), offsets, bags),
        *(bag_bits, row_bits, most_digit_bits),
    )
    groups = int(found) if thread_state.recording is None else count
    return RowGroups(distinct[:groups], starts[: groups + 1], members, found)
