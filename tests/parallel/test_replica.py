import pytest
import torch

from dlrm.batch import Batch, InputShape, TableShape
from dlrm.config import load_config
from dlrm.model import Model
from dlrm.parallel.launch import launch
from dlrm.parallel.replica import Replica
from dlrm.parallel.world import World
from dlrm.training.step import Step


def trained(world, scale=1, sharded=False, settings=()):
    """A replica after some weighted steps, some with fewer samples than there are devices."""
    shape = InputShape(4, (TableShape("small", 3 * scale), TableShape("large", 500 * scale)))
    config = load_config(None, {"tables.shard_above_rows": 400} | dict(settings))
    replica = Replica(Model(shape, config), world, sharded)
    replica.initialize_tables()
    step, random = Step(replica), torch.Generator().manual_seed(0)
    for number, size in enumerate([50, 2, 1, 31] * 3):
        dense, labels, weights = (torch.rand(size, *s, generator=random) for s in ([4], [], []))
        ids = (torch.rand(size, 2, generator=random) * torch.tensor([3, 500])).int()
        step(Batch(dense, ids, None, labels.round(), weights), number)
    return replica


def observe(world, _):
    seen = {}
    for sharded in False, True:
        sent = []
        for scale in 1, 100:
            before = world.bytes_sent
            trained(world, scale, sharded)
            sent.append(world.bytes_sent - before)
        replica = trained(world, sharded=sharded, settings={"tables.dtype": "bf16"})
        copies = [list(replica.fetch(name).values()) for name in replica.weights()]
        sgd = trained(world, sharded=sharded, settings={"optimizer.name": "sgd"})
        seen["sharded" if sharded else "replicated"] = {
            "sent": sent,
            "identical": all(torch.equal(first, c) for first, *rest in copies for c in rest),
            "rows_held": len(replica.model.tables.weight),
            "layers": world.all_gather(list(replica.layers)),
            "fetched": {name: value.tolist() for name, value in sgd.fetch("tables/large").items()},
        }
    return seen


@pytest.fixture(scope="module")
def three():
    return launch(observe, None, 3, "cpu")


@pytest.mark.parametrize("placement", ["replicated", "sharded"])
def test_replicas_stay_bit_identical_and_match_one_device(three, placement):
    assert three[placement]["identical"]
    alone = trained(World(torch.device("cpu")), settings={"optimizer.name": "sgd"})
    (name, expected), *_ = alone.fetch("tables/large").items()
    assert list(three[placement]["fetched"]) == [f"cpu_{rank}/{name}" for rank in range(3)]
    for copy in three[placement]["fetched"].values():
        torch.testing.assert_close(torch.tensor(copy), expected, atol=1e-6, rtol=0)


@pytest.mark.parametrize("placement", ["replicated", "sharded"])
def test_traffic_does_not_grow_with_the_tables(three, placement):
    small, hundredfold = three[placement]["sent"]
    flags = 12 * 297 * (placement == "sharded")  # A byte a step for each new row of a small table.
    assert 0 < hundredfold <= small + flags


def test_a_device_holds_only_its_shard(three):
    assert (three["replicated"]["rows_held"], three["sharded"]["rows_held"]) == (503, 3 + 167)


def test_layers_carry_their_devices_scope_and_none_on_a_lone_device(three):
    alone = list(trained(World(torch.device("cpu"))).layers)
    assert {"tables", "bottom/fc1", "interaction", "top/fc2"} <= set(alone)
    scoped = [[f"cpu_{rank}/{name}" for name in alone] for rank in range(3)]
    assert three["replicated"]["layers"] == scoped
