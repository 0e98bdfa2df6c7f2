import functools

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from dlrm.batch import InputShape, TableShape
from dlrm.bench.peers.floor import Floor
from dlrm.bench.peers.pytorch import PyTorch
from dlrm.bench.synthetic import SyntheticBatches
from dlrm.config import load_config
from dlrm.model import DLRM, Model
from dlrm.parallel.launch import launch
from dlrm.parallel.replica import Replica
from dlrm.parallel.world import World
from tests.bench.agreement import CASES, HAS_TORCHREC, compare_all

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:fbgemm_gpu.*")


@functools.cache
def differences(devices):
    return launch(compare_all, None, devices, "cpu")


@pytest.mark.parametrize("peer", ["pytorch", "pytorch-per-table", "torchrec"])
@pytest.mark.parametrize("devices", [1, 2])
def test_a_peer_trains_and_scores_the_same_model_as_ours(peer, devices):
    if peer == "torchrec" and not HAS_TORCHREC:
        pytest.skip("TorchRec is not installed")
    for case in CASES:
        if peer == "torchrec" and "history" in case:
            continue
        assert differences(devices)[case]["untrained"] > 1e-2, case
        assert differences(devices)[case][peer] < 1e-5, case


@pytest.mark.parametrize("variant", ["eager", "traced"])
def test_a_peer_scores_in_the_precision_that_it_is_given(variant):
    shape, world = InputShape(5, (TableShape("a", 9),)), World(torch.device("cpu"))
    replica = Replica(Model(shape, load_config(overrides={"model.members": 2})), world)
    replica.initialize_tables()
    peer, batch, scores = PyTorch(replica), SyntheticBatches(shape, world.device, 0).draw(7), []
    for peer.dtype in torch.float32, torch.bfloat16, torch.float32:
        work = peer.work("predict", batch, variant)
        scores.append(work.run(work.batch))
    assert torch.equal(scores[0], scores[2])
    assert 0 < (scores[0] - scores[1]).abs().max() < 0.01


def test_sparse_gradients_of_different_lengths_are_averaged_by_dense_collectives():
    assert differences(2)["averaged"] == [[1.5], [2], [3]]


@pytest.mark.parametrize("mode", ["train", "predict"])
def test_the_floor_multiplies_exactly_as_much_as_the_mlps_do(mode):
    shape = InputShape(5, (TableShape("a", 9), TableShape("b", 4)))
    model = {"model.interaction": "cat", "model.members": 2, "model.wide_inputs": 3}
    config = load_config(overrides={"kernels": "reference"} | model)
    world = World(torch.device("cpu"))
    batch = SyntheticBatches(shape, world.device, 0).draw(7)
    floor = Floor(Replica(Model(shape, config), world))
    work = floor.work(mode, batch)
    with FlopCounterMode(display=False) as floor_count:
        work.run(work.batch)
    with FlopCounterMode(display=False) as model_count:
        logits = DLRM(shape, config)(batch.dense, batch.ids)
        if mode == "train":
            logits.sum().backward()
    assert floor_count.get_total_flops() == model_count.get_total_flops() > 0
