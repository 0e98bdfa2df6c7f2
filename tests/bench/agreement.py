"""Trains our model and each peer on the same batches, and compares what they then predict."""

import importlib.util

import torch

from dlrm.bench.ours import Ours
from dlrm.bench.peers.pytorch import PyTorch, PyTorchPerTable, all_reduce_sparse_mean
from dlrm.bench.plan import Plan
from dlrm.bench.synthetic import SyntheticBatches
from dlrm.config import load_config
from dlrm.memory.sizes import stated_shape

HAS_TORCHREC = importlib.util.find_spec("torchrec") is not None

CASES = {
    "sgd": {},
    "adagrad bags": {"optimizer.name": "adagrad", "optimizer.lr": 0.02, "inputs.ids_per_bag": 3},
    "rowwise cat": {
        "optimizer.name": "rowwise_adagrad",
        "optimizer.lr": 0.02,
        "model.interaction": "cat",
        "tables.placement": "sharded",
        "tables.shard_above_rows": 10,
    },
    "mean itself mse, dimension 10": {
        "inputs.ids_per_bag": 2,
        "tables.pooling": "mean",
        "model.itself": True,
        "model.loss": "mse",
        "model.dim": 10,
    },
    "cross": {"model.interaction": "cross", "model.cross_rank": 4, "optimizer.table_lr": 2},
    "ensemble, wide": {"model.members": 3, "model.wide_inputs": 2, "model.first_order": True},
    "history, labels": {
        "data.sequences": {"history": "C2"},
        "data.max_length": 4,
        "data.label": ["a", "b", "c"],
        "model.members": 2,
        "optimizer.lr": 0.1,
        "inputs.ids_per_bag": 2,
    },
}


def compare(world, overrides):
    config = load_config(
        "configs/bench/kaggle.yaml",
        {"kernels": "reference", "model.dim": 8, "model.bottom": [16], "model.top": [16]}
        | {"optimizer.lr": 0.5, "optimizer.table_lr": None}
        | {"inputs.dense": 4, "inputs.table_rows": [3, 50, 20]}
        | overrides,
    )
    ids = config.inputs.ids_per_bag
    shape = stated_shape(config)
    ours = Ours(shape, config, Plan(), world, config.tables.placement == "sharded")
    kinds = [PyTorch, PyTorchPerTable]
    if HAS_TORCHREC and not shape.sequences:
        from dlrm.bench.peers.torchrec import TorchRec

        kinds.append(TorchRec)
    peers = [kind(ours.replica) for kind in kinds]
    samples = SyntheticBatches(
        shape, world.device, seed=1, ragged=ids > 1, labels=ours.model.spec.outputs
    )
    unseen = samples.draw(33)

    def run(system, mode, batch):
        work = system.work(mode, batch)
        [fed] = system.feed(mode, [work.batch])
        return work.run(fed)

    untrained = run(peers[0], "predict", unseen)
    for _ in range(3):
        batch = samples.draw(31)
        for system in ours, *peers:
            run(system, "train", batch)
    ours.start_scoring()
    expected = run(ours, "predict", unseen)
    scores = {peer.name: run(peer, "predict", unseen) for peer in peers} | {"untrained": untrained}
    for peer in peers:
        peer.close()
    return {name: float((score - expected).abs().max()) for name, score in scores.items()}


def compare_all(world, _):
    results = {name: compare(world, overrides) for name, overrides in CASES.items()}
    if world.size == 2:
        whole = torch.tensor([[[1.0], [0], [0]], [[2.0], [4], [6]]])
        results["averaged"] = (
            all_reduce_sparse_mean(whole[world.rank].to_sparse(1)).to_dense().tolist()
        )
    return results
