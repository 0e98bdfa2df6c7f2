"""The order in which batches are sent and awaited, with stand-ins for CUDA's streams."""

import contextlib
from types import SimpleNamespace

import pytest
import torch

from dlrm.parallel import prefetch as prefetching
from tests.gpu.runs import random_batch

CPU = torch.device("cpu")


class Stream:
    def __init__(self):
        self.events, self.awaited = [], []

    def record_event(self):
        event = SimpleNamespace(done=False, number=len(self.events))
        event.synchronize = lambda: setattr(event, "done", True)
        self.events.append(event)
        return event

    def wait_event(self, event):
        self.awaited.append(event.number)


@pytest.fixture
def streams(monkeypatch):
    streams = SimpleNamespace(copying=Stream(), current=Stream(), guarded=[])
    monkeypatch.setattr(prefetching, "side_stream", lambda device, purpose: streams.copying)
    monkeypatch.setattr(prefetching, "_pinned", torch.clone)
    monkeypatch.setattr(torch.cuda, "stream", contextlib.nullcontext)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: streams.current)
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda t, _: streams.guarded.append(id(t)))
    return streams


def test_a_cpu_gets_the_batches_themselves():
    batches = [random_batch(2, seed, ragged=True) for seed in range(3)]
    assert list(map(id, prefetching.prefetch(batches, CPU))) == list(map(id, batches))


@pytest.mark.parametrize("count", [0, 1, 8])
def test_each_batch_is_sent_one_ahead_and_awaited_and_the_queue_is_bounded(streams, count):
    batches = [random_batch(3, seed, ragged=False) for seed in range(count)]
    for number, (fed, batch) in enumerate(
        zip(prefetching._prefetched(batches, CPU, iter), batches, strict=True)
    ):
        assert torch.equal(fed.ids, batch.ids)
        assert len(streams.copying.events) == number + 2
        assert streams.current.awaited[-1] == number
        assert streams.guarded[-3:] == [id(fed.dense), id(fed.ids), id(fed.labels)]
        unfinished = sum(not event.done for event in streams.current.events)
        assert unfinished == min(number, prefetching.MAX_QUEUED)


def test_a_ragged_slice_sends_only_its_own_ids(streams):
    part = random_batch(50, 0, ragged=True)[10:20]
    [fed] = prefetching._prefetched([part], CPU, iter)
    assert (fed.offsets[0], fed.offsets[-1]) == (0, len(fed.ids))
    assert torch.equal(fed.offsets.diff(), part.offsets.diff())
    assert torch.equal(fed.ids, part.ids[part.offsets[0] : part.offsets[-1]])
