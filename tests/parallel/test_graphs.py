"""The logic around capture, with a stand-in for CUDA graphs that records and replays on a CPU."""

import contextlib
import functools
import logging
import weakref
from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from dlrm.batch import Batch, Place
from dlrm.config import load_config
from dlrm.inference.scorer import Scorer
from dlrm.model import DLRM, Model
from dlrm.parallel import bucket
from dlrm.parallel.graphs import MAX_SHAPES, WARM_UP_CALLS, Replayer, id_capacity, replayed
from dlrm.parallel.launch import launch
from dlrm.parallel.replica import Replica
from dlrm.parallel.world import World
from dlrm.training.step import Step
from tests import twins
from tests.gpu.runs import SETTINGS, SHAPE, SHARDED, random_batch, train

triton = pytest.importorskip("triton")
gpu = pytest.importorskip("dlrm.kernels.gpu")

UNRECORDED = torch.ops.aten._local_scalar_dense.default, torch.ops.aten._unsafe_view.default
CPU, META = torch.device("cpu"), torch.device("meta")
interpreted = pytest.mark.skipif(torch.cuda.is_available(), reason="tests/gpu uses real graphs")
either_layout = pytest.mark.parametrize("ragged", [False, True], ids=["single", "ragged"])


@contextlib.contextmanager
def diverted_launches(to, hold=lambda arguments: arguments):
    """Hands each Triton launch to `to`, as a function, rather than running it."""
    interface = triton.runtime.KernelInterface
    original = interface.__getitem__

    def diverted(kernel, grid):
        return lambda *args, **kwargs: to(
            functools.partial(original(kernel, grid), *hold(args), **kwargs)
        )

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(interface, "__getitem__", diverted)
        yield


class Tape(TorchDispatchMode):
    """Like a CUDA graph, it holds operations with their addresses and numbers, and no Python.

    While recording, nothing is written in place and new floats are NaN. Where a temporary was
    freed, each replay poisons its memory, which a real graph would use for something else.
    """

    on_capture_stream = contextlib.nullcontext

    def __init__(self):
        super().__init__()
        self.memories = {}

    @contextlib.contextmanager
    def capturing(self):
        with self, diverted_launches(lambda run: self.segment.append(run), self.held):
            yield

    def begin(self):
        self.segment = []

    def end(self):
        segment, self.segment = self.segment, []
        return torch.no_grad()(lambda: [run() for run in segment])

    def held(self, values):
        """Aliases of the tensors, which do not keep the program's temporaries from being freed."""

        def alias(tensor):
            storage = tensor.untyped_storage()
            return self.view(self.memories.get(storage.data_ptr(), storage), tensor)

        with _disable_current_modes():
            return tree_map_only(torch.Tensor, alias, values)

    def lent(self, result):
        """A new result for the program, in a storage of its own that tells when it is freed."""
        storage = result.untyped_storage()
        if not storage.nbytes() or storage.data_ptr() in self.memories:
            return result
        self.memories[storage.data_ptr()] = storage
        memory = torch.empty(0, dtype=torch.uint8).set_(storage)
        if result.is_floating_point():
            result.fill_(torch.nan)
        borrowed = torch.from_dlpack(memory).untyped_storage()
        weakref.finalize(borrowed, lambda: self.segment.append(lambda: memory.fill_(0xFF)))
        return self.view(borrowed, result)

    @staticmethod
    def view(storage, like):
        layout = like.storage_offset(), like.shape, like.stride()
        return torch.empty(0, dtype=like.dtype).set_(storage, *layout)

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if operation.is_view or operation in UNRECORDED:
            return operation(*args, **kwargs)
        held_args, held_kwargs = self.held((args, kwargs))
        run = functools.partial(operation, *held_args, **held_kwargs)
        if operation._schema.is_mutable:
            self.segment.append(run)
            return kwargs.get("out", args[0])
        result = run()
        outputs = [leaf for leaf in tree_leaves(result) if leaf is not None]
        self.segment.append(lambda: list(map(torch.Tensor.copy_, outputs, tree_leaves([run()]))))
        return tree_map_only(torch.Tensor, self.lent, result)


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


def test_the_stand_in_poisons_a_temporary_that_the_capture_let_go_of():
    world, seen = World(CPU), []

    def function(batch):
        doubled = batch.dense * 2
        if tape.memories:
            address_only = tape.held(doubled)
            del doubled
            world.outside_graph(lambda: seen.append(address_only.isnan().all()))

    replayer = Replayer(function, world, tape := Tape())
    for _ in range(WARM_UP_CALLS + 1):
        replayer(random_batch(2, 0, ragged=False))
    assert seen == [True]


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


@interpreted
@either_layout
def test_scoring_replays_few_graphs_for_any_sizes_and_casts_its_weights_once(monkeypatch, ragged):
    replayers, casts = [], []
    cast = gpu.cast_parameters

    def replay(function, world, _kernels, padded):
        replayers.append(Replayer(function, world, Tape(), padded=padded))
        return replayers[-1]

    monkeypatch.setattr("dlrm.inference.scorer.replayed", replay)
    model = DLRM(SHAPE, load_config(overrides=SETTINGS | {"model.interaction": "cat"}))
    scorer = Scorer(model, "bf16")
    batches = [random_batch(samples, samples, ragged) for samples in (60, 3, 41, 1, 64, 17)]
    with torch.no_grad():
        expected = [model(batch.dense, batch.ids, batch.offsets) for batch in batches]
    monkeypatch.setattr(
        gpu, "cast_parameters", lambda w, *rest: casts.append(id(w)) or cast(w, *rest)
    )
    torch.testing.assert_close(list(map(scorer.logits, batches)), expected, atol=1e-3, rtol=0)
    assert [len(replayer.captures) for replayer in replayers] == [1]
    assert len(casts) == len(set(casts)) > 0
    model.network.top.fc1.weight.detach().mul_(2)
    assert not torch.allclose(scorer.logits(batches[0]), expected[0], atol=1e-3)


@interpreted
@pytest.mark.parametrize("shared", [False, True], ids=["own", "shared"])
def test_one_graph_scores_any_number_of_candidates_against_a_history(monkeypatch, shared):
    replayers, shape = [], twins.SHAPES["factored history"]

    def replay(function, world, _kernels, padded):
        replayers.append(Replayer(function, world, Tape(), padded=padded))
        return replayers[-1]

    monkeypatch.setattr("dlrm.inference.scorer.replayed", replay)
    monkeypatch.setattr("dlrm.parallel.graphs._MIN_PADDED_SAMPLES", 8)
    model = DLRM(shape, load_config(None, twins.SETTINGS | {"kernels": "triton"}))
    twin, scorer, random = twins.Twin(model), Scorer(model), torch.Generator().manual_seed(0)
    for samples in 7, 2, 5, 8, 3:
        batch = replace(twins.draw(shape, samples, random), labels=None)
        ids = batch.sequences[0][: 1 if shared else samples]
        expected = twin(replace(batch, sequences=(ids.expand(samples, -1),))).detach()
        torch.testing.assert_close(scorer.logits(replace(batch, sequences=(ids,))), expected)
    assert [len(replayer.captures) for replayer in replayers] == [1]


def test_a_capture_with_room_for_more_ids_replaces_the_others():
    replayer = taped(lambda batch: batch.ids.sum(), World(CPU))
    for ids in [2000] * 3 + [5000] * 3 + [10]:
        offsets = torch.tensor([0, ids])
        replayer(Batch(torch.zeros(1, 0), torch.ones(ids, dtype=torch.int32), offsets))
    assert [len(capture.inputs.ids) for capture in replayer.captures.values()] == [5120]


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


def train_taped(world, _):
    bucket._PIECE_VALUES = 256  # So that a segment ends within the backward pass.
    placements = {}, SHARDED
    return world.all_gather(
        [train(world, 9, True, settings=s, wrap=taped).tolist() for s in placements]
    )


@interpreted
def test_two_ranks_replaying_segments_match_one():
    first, second = launch("tests.parallel.test_graphs:train_taped", None, 2, "cpu")
    assert first == second
    alone = train(World(CPU), 9, ragged=True, eagerly=True, settings={"kernels": "reference"})
    torch.testing.assert_close(torch.tensor(first), alone.expand(2, -1))


class DeviceOnly(TorchDispatchMode):
    """Refuses copies from the host, which a graph would repeat from memory long since reused."""

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        assert all(tensor.is_meta for tensor in tensors), operation
        return operation(*args, **kwargs or {})


def step_without_values(world, ragged, settings, sharded=False):
    """Meta tensors have no values, so a read-back or a shape that depends on data raises."""
    model = Model(SHAPE, load_config(overrides=SETTINGS | settings))
    model.compute_dtype = torch.bfloat16
    step, launches, collectives = Step(Replica(model, world, sharded)), [], []
    batch = random_batch(100, 0, ragged).map(lambda tensor: tensor.to(META))
    if world.connected:
        batch = replace(batch, place=Place(100, 300))
    with world.capturing(collectives.append), diverted_launches(launches.append), DeviceOnly():
        step.set_number(0)
        step._train(batch)
        with torch.no_grad():
            step.replica.logits(batch)
            model.eval()(batch.dense, batch.ids, batch.offsets)
    return launches, collectives


@either_layout
@pytest.mark.parametrize(("devices", "sharded"), [(1, False), (3, False), (3, True)])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"optimizer.name": "adagrad", "model.interaction": "cross", "model.loss": "mse"},
        {"optimizer.name": "rowwise_adagrad", "tables.dtype": "bf16", "tables.pooling": "mean"},
    ],
)
def test_a_step_reads_nothing_back_and_no_shape_depends_on_data(ragged, devices, sharded, settings):
    world = World(META) if devices == 1 else World(META, 1, devices, host_group=object())
    launches, collectives = step_without_values(world, ragged, settings, sharded)
    assert launches
    assert bool(collectives) == (devices > 1)


@pytest.mark.parametrize("name", ["history", "factored history"])
def test_a_lone_device_splits_its_batch_without_reading_back(name):
    shape, launches = twins.SHAPES[name], []
    model = Model(shape, load_config(None, twins.SETTINGS | {"kernels": "triton"}))
    step = Step(Replica(model, World(META)))
    batch = twins.draw(shape, 9, torch.Generator()).map(lambda tensor: tensor.to(META))
    with diverted_launches(launches.append):
        step._train(batch)  # A warm-up call, which brings the tables' constants to the device.
        with DeviceOnly():
            step._train(batch)
    assert launches


def test_the_reference_kernels_do_read_back():
    with pytest.raises((RuntimeError, NotImplementedError), match=r"[Mm]eta"):
        step_without_values(World(META), False, {"kernels": "reference"})
