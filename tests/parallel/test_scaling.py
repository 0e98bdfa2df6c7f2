"""What each rank does as their number grows, and that NCCL would accept it."""

import itertools
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from dlrm.batch import Batch, InputShape, TableShape
from dlrm.bench.synthetic import SyntheticBatches
from dlrm.checkpoint import Checkpoint, Progress, snapshot, tensor_file
from dlrm.config import load_config
from dlrm.data import Samples
from dlrm.data.encode.rows import Rows
from dlrm.model import Model
from dlrm.parallel import bucket
from dlrm.parallel.launch import launch
from dlrm.parallel.replica import Replica
from dlrm.parallel.values import ShardedValue, WholeValue
from dlrm.parallel.world import World
from dlrm.training.step import Step
from tests.parallel.threads import on_threads

CPU = torch.device("cpu")
SHAPE = InputShape(4, tuple(TableShape(f"t{rows}", rows) for rows in (5, 900, 50_000, 200_000)))
SETTINGS = {"tables.shard_above_rows": 1000, "model.bottom": [8], "model.top": [8, 8]}
SHARE, STEPS = 256, 3
TABLE = torch.arange(97 * 3.0).view(-1, 3)


def count_work(world, samples):
    counts = Counter()
    replica = Replica(Model(SHAPE, load_config(None, SETTINGS)), world, sharded=True)
    exchange, group = replica.exchanges[0], replica.kernels.group

    def counted_group(rows, *arguments):
        counts["ids sorted"] += len(rows)
        return group(rows, *arguments)

    def count_rows(rows, _):
        counts["bytes read"] += sum(array.nbytes for array in rows.arrays().values())

    exchange.kernels = SimpleNamespace(**vars(replica.kernels) | {"group": counted_group})
    shares = samples.batches(SHARE * world.size, 0, (0, 0), count_rows, world.share)
    for routed in replica.routed(shares, training=True):
        exchange.fetch(routed.plans[0])
        summed, _ = exchange.lookup(routed.batch, torch.float32, True)
        exchange.backward(routed.plans[0], summed)
    return counts


def test_a_sharded_rank_reads_and_sorts_no_more_among_16_than_among_2():
    means = {}
    for size in 2, 8, 16:
        batch = SyntheticBatches(SHAPE, CPU, 0).draw(STEPS * SHARE * size)
        samples = Samples(Rows(batch.dense.numpy(), batch.ids.numpy()), 0)
        counts = on_threads(size, count_work, samples)
        assert {each["bytes read"] for each in counts} == {STEPS * SHARE * (4 + 4) * 4}
        means[size] = np.mean([each["ids sorted"] for each in counts]) / (STEPS * SHARE * 4)
    assert 1 < means[16] < 1.5
    assert means[8] == pytest.approx(means[2], rel=0.01) == means[16]


@pytest.mark.parametrize("size", [1, 2, 5])
@pytest.mark.parametrize("shape", [(1,), (7, 3)])
def test_cpus_all_reduce_to_the_same_bits(size, shape):
    values = torch.randn(size, *shape, generator=torch.Generator().manual_seed(0))

    def reduce(world):
        total, highest = values[world.rank].clone(), values[world.rank].clone()
        wait = world.all_reduce_async(total)
        world.all_reduce(highest, torch.maximum)
        wait()
        return torch.stack([total, highest])

    first, *others = on_threads(size, reduce)
    torch.testing.assert_close(first, torch.stack([values.sum(0), values.amax(0)]))
    assert all(other.equal(first) for other in others)


def train(world, sharded, ragged):
    """The weights after steps whose shares are uneven or empty, and the votes that came along."""
    shape = InputShape(4, tuple(t._replace(ids_per_bag=1 + ragged) for t in SHAPE.tables[:3]))
    settings = SETTINGS | {"optimizer.name": "sgd", "model.dropout": 0.2}
    replica = Replica(Model(shape, load_config(None, settings)), world, sharded)
    replica.initialize_tables()
    step, data = Step(replica), SyntheticBatches(shape, CPU, 0, ragged=ragged)
    batches = [data.draw(size) for size in [40, 40, 40, 1, 40, 2, 300, 40]]
    if ragged:
        batches = [Batch(*b.tensors()[:4], weights=b.dense[:, 0].clone()) for b in batches]
    ballots, votes = itertools.count(world.rank), []
    routes = replica.routed([world.share_of(batch) for batch in batches], True, ballots.__next__)
    host_group, world._host_group = world._host_group, "no step may use it"
    with torch.device("meta"):  # Stands for the host: where a tensor lands that names no device.
        for number, routed in enumerate(routes):
            step(routed, number)
            votes.append(routed.vote)
    world._host_group = host_group
    values = [
        value.read(0, min(len(value), 3000)).flatten() for value in replica.weights().values()
    ]
    return {"weights": torch.cat(values).tolist(), "votes": votes}


CASES = list(itertools.product([False, True], repeat=2))


def break_rules(world):
    found = {}
    if torch.cuda.device_count():
        return found
    value = torch.ones(3)
    wait = world.all_reduce_async(value)
    found["read early"] = bool(value.isnan().all())
    wait()
    for name, wrong in ("host", torch.ones(1, device="meta")), ("size", torch.ones(1 + world.rank)):
        try:
            world.all_reduce(wrong)
        except AssertionError:
            found[name] = True
    return found


def save(world, folder):
    """How many bytes each rank wrote of one sharded and one whole value."""
    tensor_file._BLOCK_BYTES, wrote = 64, Counter()
    raw = snapshot.raw
    snapshot.raw = lambda block: wrote.update(bytes=block.nbytes) or raw(block)
    local = torch.zeros(-(-len(TABLE) // world.size), 3)
    values = {"whole": WholeValue(TABLE[:2]), "table": ShardedValue(local, len(TABLE), world)}
    values["table"].write(0, TABLE)
    encoder = SimpleNamespace(save=Path.mkdir)
    parts, path = {"weights": values}, Path(folder, "saved")
    snapshot.write_checkpoint(world, path, load_config(), encoder, parts, Progress(), "")
    return {"path": str(path), "wrote": world.all_gather(wrote["bytes"])}


def observe(world, folder):
    bucket._PIECE_VALUES = 32  # So that pieces of the gradient leave during the backward pass.
    runs = [train(world, *case) for case in CASES]
    return {"runs": runs, "saved": save(world, folder), "caught": break_rules(world)}


@pytest.fixture(scope="module")
def three(tmp_path_factory):
    return launch(observe, str(tmp_path_factory.mktemp("three")), 3, "cpu")


@pytest.mark.parametrize(("sharded", "ragged"), CASES)
def test_routed_steps_match_one_device_and_carry_the_votes(three, sharded, ragged):
    ours, alone = three["runs"][CASES.index((sharded, ragged))], train(World(CPU), False, ragged)
    assert ours["votes"] == [vote + 2 for vote in alone["votes"]] == list(range(2, 10))
    np.testing.assert_allclose(ours["weights"], alone["weights"], atol=1e-6)


@pytest.mark.skipif(torch.cuda.device_count() > 0, reason="the stand-in is off beside a GPU")
def test_the_workers_are_held_to_the_rules(three):
    assert three["caught"] == {"read early": True, "host": True, "size": True}


def test_every_rank_writes_its_part_of_a_sharded_table(three):
    path, wrote = Path(three["saved"]["path"]), three["saved"]["wrote"]
    Checkpoint(path).verify(["weights"])
    saved = load_file(path / "weights.safetensors")
    assert saved["table"].equal(TABLE) and saved["whole"].equal(TABLE[:2])
    assert sum(wrote) == TABLE.nbytes + 24 and max(wrote) < 1.3 * min(wrote)


def test_the_last_layers_gradients_leave_before_the_backward_pass_ends(monkeypatch):
    monkeypatch.setattr(bucket, "_PIECE_VALUES", 32)
    replica = Replica(Model(SHAPE, load_config(None, SETTINGS)), World(CPU))
    replica.initialize_tables()
    (summed,), _, loss = Step(replica).forward(SyntheticBatches(SHAPE, CPU, 0).draw(20))
    sent = []

    def all_reduce(piece):
        sent.append((summed.grad is None, piece.clone()))
        return lambda: None

    replica.flat.backward(loss, all_reduce)
    assert sent[0][0] and not sent[-1][0]
    assert torch.equal(torch.cat([piece for _, piece in sent[::-1]]), replica.flat.grad_bucket)
