"""A short job with everything that a captured step must survive, for any device."""

import torch

from dlrm.batch import Batch, InputShape, TableShape
from dlrm.config import load_config
from dlrm.model import DTYPES, Model
from dlrm.parallel.graphs import replayed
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


def train(world, samples, ragged, eagerly=False, precision="fp32", settings=(), wrap=replayed):
    """Every loss, score and final weight of four epochs, as one vector.

    The learning rate changes at each step, and each epoch ends in a short batch and an evaluation.
    """
    model = Model(SHAPE, load_config(overrides=SETTINGS | dict(settings)))
    model.compute_dtype = DTYPES[precision]
    replica = Replica(model, world)
    replica.initialize_tables()
    step = Step(replica)
    take_step, score = (f if eagerly else wrap(f, world) for f in (step._train, step.replica.score))
    seen = []
    for number in range(8):
        size = 1 if number % 2 else samples
        batch = random_batch(size, number, ragged).map(lambda tensor: tensor.to(world.device))
        step.set_number(number)
        take_step(batch)
        seen.append(replica.flat.loss.to("cpu", copy=True)[None])
        if number % 2:
            batch = random_batch(samples, -number, ragged).map(lambda t: t.to(world.device))
            seen += world.all_gather(score(batch).to("cpu", copy=True))
    assert step.applied == 8
    weights = replica.flat.weights, model.tables.weight.flatten().float()
    return torch.cat([*seen, *(tensor.cpu() for tensor in weights)])
