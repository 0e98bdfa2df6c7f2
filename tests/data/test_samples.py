import threading

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from dlrm.data import Samples
from dlrm.data.encode.rows import Rows
from dlrm.data.store import samples
from dlrm.parallel.world import World
from tests.data.logs import as_csv, samples_of, shop_rows


def numbered(count):
    """Sorted by label."""
    numbers = np.arange(count, dtype=np.int32)[:, None]
    labels = np.float32(numbers[:, 0] >= count // 2)
    return Samples(Rows(np.float32(numbers), numbers, labels=labels), int(labels.sum()))


def order(rows, *arguments):
    return np.concatenate([[], *(batch.ids[:, 0] for batch in rows.batches(*arguments))]).tolist()


def test_the_order_depends_on_seed_and_epoch_alone_and_can_start_anywhere(monkeypatch):
    monkeypatch.setattr(samples, "CHUNK_ROWS", 4)
    monkeypatch.setattr(samples, "WINDOW_CHUNKS", 5)
    monkeypatch.setattr(samples, "_SPAN_BATCHES", 3)

    @given(st.integers(1, 200), st.integers(1, 70), st.integers(0, 200))
    def check(count, batch_size, start):
        rows = numbered(count)
        whole = order(rows, count, 0, (3, 1))
        assert sorted(whole) == order(rows, batch_size) == list(range(count))
        assert order(rows, batch_size, start, (3, 1)) == whole[start:]
        assert {len(b) for b in list(rows.batches(batch_size, start, (3, 1)))[:-1]} <= {batch_size}

    check()
    assert len({tuple(order(numbered(99), 9, 0, key)) for key in [(0, 0), (0, 1), (1, 0)]}) == 3


def test_the_shares_of_a_batch_join_up_to_the_batch(fit, write):
    train = fit(write(as_csv(shop_rows(67)))).train

    def mark(rows, first):
        rows.labels[:] = first + np.arange(len(rows.labels))

    arguments = 33, 0, (0, 0), mark
    worlds = [World(torch.device("cpu"), rank, 4) for rank in range(4)]
    shares = zip(*(train.batches(*arguments, world.share) for world in worlds), strict=True)
    for whole, parts in zip(train.batches(*arguments), shares, strict=True):
        assert samples_of(part for part in parts if len(part)) == samples_of([whole])
        assert [part.place for part in parts] == [w.share_of(whole).place for w in worlds]


def test_a_store_sorted_by_label_is_mixed_while_read_in_chunks():
    batches = list(numbered(1_000_000).batches(2000, shuffle=(0, 0)))
    rates = np.array([batch.labels.mean() for batch in batches])
    assert np.abs(rates - 0.5).max() < 0.1
    chunks = torch.cat([batch.ids for batch in batches[:50]]) // samples.CHUNK_ROWS
    assert len(chunks.unique()) <= samples.WINDOW_CHUNKS


def test_bags_stay_with_their_rows_and_a_batch_holds_only_its_own(fit, write, monkeypatch):
    monkeypatch.setattr(samples, "_LARGE_BYTES", 0)
    train = fit(write(as_csv(shop_rows(700)))).train
    plain, batches = samples_of(train.batches(700)), list(train.batches(33, shuffle=(0, 0)))
    assert samples_of(batches) != plain
    assert sorted(samples_of(batches)) == sorted(plain)
    assert all((b.offsets[0], b.offsets[-1]) == (0, len(b.ids)) for b in batches)


@pytest.mark.parametrize("end", [lambda batches: batches.close(), list])
def test_the_thread_ends_with_the_iterator(end):
    before = set(threading.enumerate())
    batches = numbered(10_000).batches(8)
    next(batches)
    assert set(threading.enumerate()) > before
    end(batches)
    assert set(threading.enumerate()) == before
