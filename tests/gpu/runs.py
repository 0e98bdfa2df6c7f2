"""A short job with everything that a captured step must survive, for any device."""

import functools

import torch

from dlrm.batch import Batch, InputShape, TableShape
from dlrm.config import load_config
from dlrm.model import DTYPES, Model
from dlrm.parallel.replica import Replica
from dlrm.training.step import Step

ROWS = (3, 50, 1000)
SHAPE = InputShape(5, tuple(TableShape(f"t{rows}", rows) for rows in ROWS))
SETTINGS = {
    "kernels": "triton",
    "model.dim": 16,
    "model.bottom": [],
    "model.top": [24],
    "model.dropout": 0.2,
    "tables.pooling": "sum",
    "optimizer.name": "sgd",
    "optimizer.lr": 0.1,
    "optimizer.warmup_steps": 20,
}
SHARDED = {"tables.placement": "sharded", "tables.shard_above_rows": 10}


def random_batch(samples, seed, ragged):
    random = torch.Generator().manual_seed(seed)
    dense = torch.rand(samples, SHAPE.dense, generator=random)
    lengths = torch.randint(*(0, 4) if ragged else (1, 2), (samples * len(ROWS),), generator=random)
    limits = torch.tensor(ROWS).repeat(samples).repeat_interleave(lengths)
    ids = (torch.rand(len(limits), generator=random) * limits).int()
    labels = (dense[:, 0] > 0.5).float()
    if not ragged:
        return Batch(dense, ids.view(samples, len(ROWS)), None, labels)
    weights = torch.rand(samples, generator=random)
    return Batch(dense, ids, torch.nn.functional.pad(lengths.cumsum(0), (1, 0)), labels, weights)


def train(world, samples, ragged, eagerly=False, precision="fp32", settings=(), wrap=None):
    """Every loss, score and final weight of four epochs, as one vector.

    The learning rate changes at each step, and each epoch ends in a short batch and an evaluation.
    """
    model = Model(SHAPE, load_config(overrides=SETTINGS | {"replay": not eagerly} | dict(settings)))
    model.compute_dtype = DTYPES[precision]
    replica = Replica(model, world, model.config.tables.placement == "sharded")
    if wrap:
        wrapped = functools.cache(lambda function, _source: wrap(function, world))
        source = replica.exchanges[0].source
        replica.replay = lambda f, batch: wrapped(f, source().data_ptr())(batch)
    replica.initialize_tables()
    step = Step(replica)
    seen = []
    batches = (random_batch(1 if n % 2 else samples, n, ragged) for n in range(8))
    for number, routed in enumerate(replica.routed(map(world.share_of, batches), training=True)):
        step(routed, number)
        seen.append(replica.flat.loss.to("cpu", copy=True)[None])
        if number % 2:
            batch = random_batch(samples, -number, ragged).map(lambda t: t.to(world.device))
            seen.append(world.all_gather_rows(replica.score(batch)).cpu())
    assert step.applied == 8
    weights = [value.read(0, len(value)).flatten().float() for value in replica.weights().values()]
    return torch.cat([*seen, *(tensor.cpu() for tensor in weights)])
