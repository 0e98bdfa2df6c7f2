"""Groups bags by row, with a parallel radix sort of the keys `row << bag_bits | bag`."""

import torch
from torch import Tensor

from dlrm.errors import DlrmError
from dlrm.kernels.cpu.buffers import empty, scratch
from dlrm.kernels.cpu.embedding_bag import bag_layout, bag_start
from dlrm.kernels.cpu.launch import (
    Kernel,
    Pointer,
    barrier,
    inlined,
    thread_count,
    thread_id,
    thread_range,
    thread_state,
)
from dlrm.kernels.cpu.simd import as_int64, prefetch_to_write
from dlrm.kernels.interface import RowGroups

_MAX_DIGIT_BITS = 12
_HISTOGRAM = 2 << _MAX_DIGIT_BITS
"""The int64 values per thread: each digit's count, followed by its next output position."""


@inlined
def _radix_pass(
    out: Pointer, keys: Pointer, count: int, histograms: Pointer, shift: int, digits: int
) -> None:
    """One stable pass. Each thread counts the digits of its keys, then scatters the keys."""
    counts = histograms + thread_id() * _HISTOGRAM
    positions = counts + digits
    first, last = thread_range(count)
    for digit in range(digits):
        counts[digit] = 0
    for k in range(first, last):
        counts[keys[k] >> shift & digits - 1] += 1
    barrier()
    position, this_thread, num_threads = 0, thread_id(), thread_count()
    for digit in range(digits):
        for other in range(num_threads):
            if other == this_thread:
                positions[digit] = position
            position += histograms[other * _HISTOGRAM + digit]
    for k in range(first, last):
        key = keys[k]
        digit = key >> shift & digits - 1
        position = positions[digit]
        out[position], positions[digit] = key, position + 1
        prefetch_to_write(out + position + 16)  # The CPU cannot follow this many streams.
    barrier()


@Kernel
def _group(
    unique_rows: Pointer,
    starts: Pointer,
    sorted_bags: Pointer,
    group_count: Pointer,
    workspace: Pointer,
    rows: Pointer,
    offsets: Pointer,
    bags: int,
    bag_bits: int,
    row_bits: int,
    max_digit_bits: int,
) -> None:
    keys, padding = as_int64(workspace), bag_start(offsets, 0)
    count = bag_start(offsets, bags) - padding
    spare, histograms = keys + count, keys + 2 * count
    first, last = thread_range(bags)
    for bag in range(first, last):
        for k in range(bag_start(offsets, bag), bag_start(offsets, bag + 1)):
            keys[k - padding] = rows[k] << bag_bits | bag
    barrier()

    passes = (row_bits + max_digit_bits - 1) // max_digit_bits
    digit_bits = (row_bits + passes - 1) // passes
    for number in range(passes):
        _radix_pass(spare, keys, count, histograms, bag_bits + number * digit_bits, 1 << digit_bits)
        keys, spare = spare, keys

    # Each thread finds the group starts in its range. A prefix sum over threads numbers them.
    first, last = thread_range(count)
    heads, groups = spare + first, 0
    previous = keys[first - 1] >> bag_bits if first else -1
    for k in range(first, last):
        row = keys[k] >> bag_bits
        sorted_bags[k] = keys[k] & (1 << bag_bits) - 1
        heads[groups] = k
        groups += row != previous
        previous = row
    histograms[thread_id() * _HISTOGRAM] = groups
    barrier()
    before = 0
    for other in range(thread_id()):
        before += histograms[other * _HISTOGRAM]
    for number in range(groups):
        starts[before + number] = heads[number]
        unique_rows[before + number] = keys[heads[number]] >> bag_bits
    if thread_id() == thread_count() - 1:
        group_count[0], starts[before + groups] = before + groups, count


def group(rows: Tensor, offsets: Tensor | None, row_limit: int) -> RowGroups:
    count = rows.numel()
    offsets, bags = bag_layout(rows, offsets)
    bag_bits, row_bits = bags.bit_length(), max(row_limit.bit_length(), 1)
    if max(count, bags) >= 2**31 or bag_bits + row_bits > 63:
        raise DlrmError(
            f"a batch of {count:,} ids in {bags:,} bags is too large: use a smaller one"
        )
    unique_rows, group_count = empty(count, dtype=torch.int64), empty(dtype=torch.int64)
    starts, sorted_bags = empty(count + 1, dtype=torch.int32), empty(count, dtype=torch.int32)
    num_threads = torch.get_num_threads()
    workspace = scratch(2 * (2 * count + num_threads * _HISTOGRAM))
    # Threads write each digit's keys side by side, and fight over cache lines if those are few.
    # They also read all histograms. So more threads take fewer bits, and a short sort one thread.
    max_digit_bits = min(max((count // (64 * num_threads**2)).bit_length(), 8), _MAX_DIGIT_BITS)
    _group(
        count // 2,
        *(unique_rows, starts, sorted_bags, group_count, workspace),
        *(rows.contiguous(), offsets, bags),
        *(bag_bits, row_bits, max_digit_bits),
    )
    groups = int(group_count) if thread_state.recording is None else count
    return RowGroups(unique_rows[:groups], starts[: groups + 1], sorted_bags, group_count)
