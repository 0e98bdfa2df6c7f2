"""The report for GPUs, against the bytes that whole epochs hold when run on meta tensors."""

import contextlib
import functools
import weakref
from collections import Counter
from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from dlrm.batch import Batch, Place
from dlrm.config import load_config
from dlrm.memory import report
from dlrm.memory.sizes import stated_shape
from dlrm.metrics import ScoreHistogram
from dlrm.model import Model
from dlrm.parallel.graphs import Replayer
from dlrm.parallel.replica import Replica
from dlrm.parallel.world import World
from dlrm.training.step import Step
from tests.parallel.test_graphs import META, diverted_launches

SHARE = 65_536


class Allocator(TorchDispatchMode):
    """Each pool keeps its peak, as a GPU's does. It also records graphs, which do nothing."""

    on_capture_stream = contextlib.nullcontext

    def __init__(self):
        super().__init__()
        self.pool, self.live, self.peaks, self.known = (
            "eager",
            Counter(),
            Counter(),
            weakref.WeakSet(),
        )

    @contextlib.contextmanager
    def capturing(self):
        self.pool = "graphs"
        yield
        self.pool = "eager"

    def begin(self):
        pass

    def end(self):
        return lambda: None

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        for leaf in tree_leaves(result) if not operation.is_view else ():
            if isinstance(leaf, torch.Tensor) and leaf.is_meta:
                self.count(leaf.untyped_storage())
        return result

    def count(self, storage):
        if storage not in self.known:
            self.known.add(storage)
            self.live[self.pool] += storage.nbytes()
            self.peaks[self.pool] = max(self.peaks[self.pool], self.live[self.pool])
            weakref.finalize(storage, self.live.subtract, {self.pool: storage.nbytes()})


class WorstCase(World):
    """One of several ranks, to which no id repeats unless its table is too small."""

    def __init__(self, size, rows, above_rows):
        super().__init__(META, 0, size, object() if size > 1 else None)
        whole = [count for count in rows if count <= above_rows]
        self.mine = sum(min(count, SHARE) for count in whole)
        self.touched = sum(min(count, SHARE * size) for count in whole)
        self.each = (len(rows) - len(whole)) * SHARE // size

    def read_async(self, tensor, wait=None):
        header = [[self.each or self.mine, 0, 0]] * self.size
        return lambda: [self.touched, [self.each] * self.size + [self.mine], header][tensor.dim()]

    def _start(self, collective):
        return lambda: None


def traced_bytes(config, devices):
    rows, sharded = config.inputs.table_rows, config.tables.placement == "sharded"
    world = WorstCase(devices, rows, config.tables.shard_above_rows if sharded else max(rows))
    model, allocator = Model(stated_shape(config), config), Allocator()
    model.compute_dtype = torch.bfloat16

    def epoch():
        for samples in [SHARE] * 4 + [SHARE - 1]:
            with META:
                ids = torch.empty(samples, len(rows), dtype=torch.int32)
                batch = Batch(torch.empty(samples, 13), ids, None, torch.empty(samples))
            yield replace(batch, place=Place(0, samples * devices))

    with allocator, diverted_launches(lambda run: None):
        step = Step(replica := Replica(model, world, sharded))
        replayers = functools.cache(lambda function: Replayer(function, world, allocator))
        replica.replay = lambda function, batch: replayers(function)(batch)
        for _ in range(3):  # The short last batch is captured in the third.
            for routed in replica.routed(epoch(), training=True):
                step(routed, 0)
            histogram = ScoreHistogram(META)
            for routed in replica.routed(epoch(), training=False):
                histogram.add(replica.score_routed(routed), routed.batch)
            del histogram
    assert allocator.peaks["graphs"]
    return allocator.peaks.total()


@pytest.mark.parametrize(("devices", "placement"), [(1, "auto"), (8, "replicated"), (8, "sharded")])
def test_the_report_covers_whole_epochs_with_their_graphs_and_validations(devices, placement):
    settings = {"kernels": "triton", "device": "cuda", "tables.placement": placement}
    config = load_config("configs/bench/mlperf.yaml", settings)
    found = report(stated_shape(config), config, devices, SHARE * devices, 80 * 10**9)
    layers = {layer.name.removeprefix("gpu_0/"): layer.training for layer in found.layers}
    tables = sum(usage.parameters for name, usage in layers.items() if name.startswith("tables/"))
    counted = found.total_bytes - tables - layers["libraries"].buffers
    traced = traced_bytes(config, devices) - tables
    # The report is higher, as it does not count on a freed block being fit for the next tensor.
    assert traced <= counted < 2.5 * traced
    if devices == 1:
        assert counted - SHARE * layers["graphs"].bytes_per_sample < traced
