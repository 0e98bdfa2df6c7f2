"""The logic around capture, with a stand-in for CUDA graphs that records and replays on a CPU."""

import contextlib
import functools
import logging

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from dlrm.config import load_config
from dlrm.model import Model
from dlrm.parallel.graphs import MAX_SHAPES, WARM_UP_CALLS, Replayer, id_capacity, replayed
from dlrm.parallel.launch import launch
from dlrm.parallel.replica import Replica
from dlrm.parallel.world import World
from dlrm.training.step import Step
from tests.gpu.runs import SETTINGS, SHAPE, random_batch, train

triton = pytest.importorskip("triton")

CPU, META = torch.device("cpu"), torch.device("meta")
interpreted = pytest.mark.skipif(torch.cuda.is_available(), reason="tests/gpu uses real graphs")
either_layout = pytest.mark.parametrize("ragged", [False, True], ids=["single", "ragged"])


@contextlib.contextmanager
def diverted_launches(to):
    """Hands each Triton launch to `to`, as a function, rather than running it."""
    interface = triton.runtime.KernelInterface
    original = interface.__getitem__

    def diverted(kernel, grid):
        return lambda *args, **kwargs: to(lambda: original(kernel, grid)(*args, **kwargs))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(interface, "__getitem__", diverted)
        yield


class Tape(TorchDispatchMode):
    """Like a CUDA graph, it holds operations with their addresses and numbers, and no Python.

    While recording, nothing is written in place and new floats are NaN.
    """

    on_capture_stream = contextlib.nullcontext

    @contextlib.contextmanager
    def capturing(self):
        with self, diverted_launches(lambda run: self.segment.append(run)):
            yield

    def begin(self):
        self.segment = []

    def end(self):
        segment, self.segment = self.segment, None
        return torch.no_grad()(lambda: [run() for run in segment])

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if operation.is_view or operation is torch.ops.aten._local_scalar_dense.default:
            return operation(*args, **kwargs)
        held_args, held_kwargs = tree_map_only(torch.Tensor, torch.Tensor.detach, (args, kwargs))
        run = functools.partial(operation, *held_args, **held_kwargs)
        if operation._schema.is_mutable:
            self.segment.append(run)
            return kwargs.get("out", args[0])
        result = run()
        outputs = [leaf.detach() for leaf in tree_leaves(result) if leaf is not None]
        for output in outputs:
            if output.is_floating_point():
                output.fill_(torch.nan)
        self.segment.append(lambda: list(map(torch.Tensor.copy_, outputs, tree_leaves([run()]))))
        return result


def taped(function, world):
    return Replayer(function, world, Tape())


def test_the_reference_kernels_are_never_replayed():
    assert replayed(len, World(CPU), "reference") is len


def test_each_call_acts_once_and_python_runs_only_until_the_capture():
    total, python_runs = torch.zeros(()), []

    def add(batch):
        python_runs.append(len(batch))
        return total.add_(batch.dense.sum()) * 2

    replayer, expected = taped(add, World(CPU)), 0
    for seed in range(6):
        batch = random_batch(4, seed, ragged=False)
        expected += batch.dense.sum()
        assert replayer(batch) == 2 * expected
    assert len(python_runs) == WARM_UP_CALLS + 1


def test_collectives_run_between_segments_at_each_call_but_not_while_capturing():
    world, value, seen = World(CPU), torch.zeros(()), []

    def function(batch):
        value.copy_(batch.dense[0, 0])
        world.outside_graph(lambda: seen.append(float(value)))
        value.zero_()

    replayer, batches = taped(function, world), [random_batch(1, s, False) for s in range(5)]
    for batch in batches:
        replayer(batch)
    assert seen == [float(batch.dense[0, 0]) for batch in batches]


def test_a_failed_capture_leaves_collectives_eager():
    world, outcomes = World(CPU), iter([1] * WARM_UP_CALLS + [0])
    replayer = taped(lambda batch: 1 / next(outcomes), world)
    with pytest.raises(ZeroDivisionError):
        for _ in range(WARM_UP_CALLS + 1):
            replayer(random_batch(1, 0, ragged=False))
    ran = []
    world.outside_graph(lambda: ran.append(True))
    assert ran


def test_shapes_past_the_limit_run_eagerly_and_it_is_said_once(caplog):
    replayer = taped(lambda batch: batch.dense + 1, World(CPU))
    with caplog.at_level(logging.INFO, "dlrm"):
        for samples in range(1, MAX_SHAPES + 4):
            for seed in range(WARM_UP_CALLS + 2):
                batch = random_batch(samples, seed, ragged=False)
                assert torch.equal(replayer(batch), batch.dense + 1)
    assert len(replayer.captures) == MAX_SHAPES
    assert caplog.text.count("will run eagerly") == 1


def test_ragged_ids_get_few_capacities_and_little_padding():
    counts = [0, 1, 1024, 1025, *range(4096, 2**22, 997)]
    assert all(ids <= id_capacity(ids) <= max(1.25 * ids, ids + 1024) for ids in counts)
    assert len({id_capacity(ids) for ids in range(2**20 + 1, 2**21, 997)}) == 4


@interpreted
@either_layout
def test_replayed_training_equals_eager_training(ragged):
    replayers = []

    def wrap(function, world):
        replayers.append(taped(function, world))
        return replayers[-1]

    job = {"samples": 9, "ragged": ragged, "settings": {"optimizer.name": "rowwise_adagrad"}}
    assert torch.equal(train(World(CPU), wrap=wrap, **job), train(World(CPU), eagerly=True, **job))
    assert [len(replayer.captures) for replayer in replayers] == [2, 1]


def train_taped(world, ragged):
    return world.all_gather(train(world, 9, ragged, wrap=taped).tolist())


@interpreted
def test_two_ranks_replaying_segments_match_one():
    first, second = launch("tests.parallel.test_graphs:train_taped", True, 2, "cpu")
    assert first == second
    alone = train(World(CPU), 9, ragged=True, eagerly=True, settings={"kernels": "reference"})
    torch.testing.assert_close(torch.tensor(first), alone)


class DeviceOnly(TorchDispatchMode):
    """Refuses copies from the host, which a graph would repeat from memory long since reused."""

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        assert all(tensor.is_meta for tensor in tensors), operation
        return operation(*args, **kwargs or {})


def step_without_values(world, ragged, settings):
    """Meta tensors have no values, so a read-back or a shape that depends on data raises."""
    model = Model(SHAPE, load_config(overrides=SETTINGS | settings))
    model.compute_dtype = torch.bfloat16
    step, launches, collectives = Step(Replica(model, world)), [], []
    batch = random_batch(100, 0, ragged).map(lambda tensor: tensor.to(META))
    with world.capturing(collectives.append), diverted_launches(launches.append), DeviceOnly():
        step(batch, 0)
        step.replica.score(batch)
        with torch.no_grad():
            model.eval()(batch.dense, batch.ids, batch.offsets)
    return launches, collectives


@either_layout
@pytest.mark.parametrize("devices", [1, 3])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"optimizer.name": "adagrad", "model.interaction": "cross", "model.loss": "mse"},
        {"optimizer.name": "rowwise_adagrad", "tables.dtype": "bf16", "tables.pooling": "mean"},
    ],
)
def test_a_step_reads_nothing_back_and_no_shape_depends_on_data(ragged, devices, settings):
    world = World(META) if devices == 1 else World(META, 1, devices, host_group=object())
    launches, collectives = step_without_values(world, ragged, settings)
    assert launches
    assert bool(collectives) == (devices > 1)


def test_the_reference_kernels_do_read_back():
    with pytest.raises((RuntimeError, NotImplementedError), match=r"[Mm]eta"):
        step_without_values(World(META), False, {"kernels": "reference"})
