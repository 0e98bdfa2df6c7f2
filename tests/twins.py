"""Histories, weighted lists and compact tables, against a twin that reads one id at a time."""

import copy

import torch
from torch import nn
from torch.nn import functional

from dlrm.batch import Batch, InputShape, SequenceShape, TableShape
from dlrm.config import load_config
from dlrm.inference.scorer import Scorer
from dlrm.model import DLRM, Features, History, Model
from dlrm.model.fused import FusedModule
from dlrm.parallel.replica import Replica
from dlrm.training.step import Step

USER, ITEM, TAGS = TableShape("user", 9), TableShape("item", 23), TableShape("tags", 11, 2.0)
CLICKED, BOUGHT = SequenceShape("clicked", "item", 5), SequenceShape("bought", "item", 2)
SHAPES = {
    "history": InputShape(2, (USER._replace(scale=0.5), ITEM), (CLICKED,)),
    "two histories beside a list": InputShape(2, (USER, ITEM, TAGS), (CLICKED, BOUGHT)),
    "frozen history, narrow list": InputShape(
        2,
        (
            USER._replace(frozen=True),
            ITEM._replace(dim=12, frozen=True, scale=0.7),
            TAGS._replace(dim=3),
        ),
        (CLICKED,),
    ),
    "factored history": InputShape(0, (USER, ITEM._replace(collisions=4, dim=5)), (CLICKED,)),
    "factored list": InputShape(2, (USER._replace(collisions=2), TAGS._replace(collisions=3))),
    "weighted lists": InputShape(
        2,
        (TAGS._replace(weighted=True), USER, TableShape("more", 7, 3.0, 4, 2, weighted=True)),
    ),
}
SETTINGS = {
    "model.dim": 8,
    "model.bottom": [8],
    "model.top": [8],
    "tables.init": {"std": 0.5},
    "optimizer.name": "adagrad",
    "optimizer.lr": 0.05,
    "optimizer.table_prior": 0.01,
    "optimizer.average": False,
}
_SIZES = [7, 7, 7, 7, 1, 7]
"""Enough of one size to be replayed, and one that leaves devices without a sample."""


def draw(shape, samples, generator):
    def integers(limit, *size):
        return torch.randint(limit, size, generator=generator, dtype=torch.int32)

    bags = [
        integers(table.rows, 1 if table.ids_per_bag == 1 else int(integers(4)))
        for _ in range(samples)
        for table in shape.tables
    ]
    ids, offsets = torch.cat(bags), torch.tensor([0, *map(len, bags)]).cumsum(0)
    if all(table.ids_per_bag == 1 for table in shape.tables):
        ids, offsets = ids.view(samples, -1), None
    sequences = tuple(
        integers(ITEM.rows, samples, own.length).where(
            torch.arange(own.length) >= integers(own.length + 1, samples, 1), -1
        )
        for own in shape.sequences
    )
    is_weighted = any(table.weighted for table in shape.tables)
    return Batch(
        torch.rand(samples, shape.dense, generator=generator),
        ids,
        offsets,
        integers(2, samples).float(),
        id_weights=torch.randn(ids.shape, generator=generator) if is_weighted else None,
        sequences=sequences,
    )


class Twin(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.shape, self.pooling = model.shape, model.config.tables.pooling
        self.dim, self.network = model.spec.dim, copy.deepcopy(model.network)
        for layer in self.network.modules():
            if isinstance(layer, FusedModule):
                layer.kernels = "reference"
        frozen = [f"tables/{table.name}" for table in model.shape.tables if table.frozen]
        self.tables = {
            name: nn.Parameter(value.clone(), name not in frozen)
            for name, value in model.named_values().items()
            if name.startswith("tables/")
        }

    def named_values(self):
        return self.tables | {k.replace(".", "/"): v for k, v in self.network.named_parameters()}

    def vector(self, table, id):
        name, collisions = f"tables/{table.name}", table.collisions
        if collisions:
            quotient, remainder = (self.tables[f"{name}:{p}"] for p in ("quotient", "remainder"))
            row = quotient[id // collisions] * remainder[id % collisions]
        else:
            row = self.tables[name][id]
        row = row * table.scale
        return self.tables[f"{name}:projection"] @ row if table.dim or table.frozen else row

    def forward(self, batch):
        tables, ids = self.shape.tables, batch.ids.flatten().tolist()
        offsets = list(range(len(ids) + 1)) if batch.offsets is None else batch.offsets.tolist()
        pooled = []
        for bag in range(len(offsets) - 1):
            table, places = tables[bag % len(tables)], range(offsets[bag], offsets[bag + 1])
            total = torch.zeros(self.dim)
            for place in places:
                weight = batch.id_weights[place] if table.weighted else 1
                total = total + weight * self.vector(table, ids[place])
            pooled.append(total / max(len(places), 1) if self.pooling == "mean" else total)
        sequences = {}
        for own, ids in zip(self.shape.sequences, batch.sequences, strict=True):
            [table] = (table for table in tables if table.name == own.table)
            vectors = [self.vector(table, max(id, 0)) for id in ids.flatten().tolist()]
            sequences[own.name] = History(torch.stack(vectors).view(*ids.shape, -1), ids >= 0)
        pooled = torch.stack(pooled).view(len(batch), len(tables), -1)
        return self.network(Features(batch.dense, pooled, sequences=sequences)).squeeze(-1)


def train_beside_twin(world, shape, overrides):
    """The largest difference in any logit or weight, and the least that a trained weight moved."""
    config, generator = load_config(None, SETTINGS | overrides), torch.Generator().manual_seed(0)
    twin = Twin(DLRM(shape, config))
    before = copy.deepcopy(twin.named_values())
    groups = [
        {"params": [v for k, v in twin.named_values().items() if _is_rows(k) == is_rows]}
        for is_rows in (True, False)
    ]
    optimizers = [
        torch.optim.Adagrad(groups[:1], 0.05, initial_accumulator_value=0.01),
        torch.optim.Adagrad(groups[1:], 0.05),
    ]
    replica = Replica(Model(shape, config), world, config.tables.placement == "sharded")
    step = Step(replica)
    step.initialize(batch_size=1)
    batches, errors = [draw(shape, size, generator) for size in _SIZES], []
    for number, routed in enumerate(replica.routed(map(world.share_of, batches), training=True)):
        step(routed, number)
        logits, labels = twin.train()(batches[number]), batches[number].labels
        labels = labels if logits.dim() == 1 else labels[:, None].expand_as(logits)
        losses = functional.binary_cross_entropy_with_logits(logits, labels, reduction="sum")
        (losses / len(labels)).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    scorer = Scorer(replica.model) if world.size == 1 else None
    for batch in batches:
        on_device = batch.map(lambda tensor: tensor.to(world.device))
        logits = scorer.logits(on_device) if scorer else replica.score(on_device)
        errors.append(world.all_gather_rows(logits).cpu() - twin.eval()(batch))
    after = twin.named_values()
    assert after.keys() == replica.weights().keys()
    errors += [next(iter(replica.fetch(name).values())) - after[name] for name in after]
    moves = [
        after[k] - before[k] for k in after if k.startswith("tables/") and after[k].requires_grad
    ]
    return {
        "error": max(float(error.detach().abs().max()) for error in errors),
        "moved": min(float(move.detach().abs().max()) for move in moves),
    }


def _is_rows(name):
    return name.startswith("tables/") and not name.endswith(":projection")


def train_all_beside_twins(world, cases):
    return {
        f"{name}, {case}": train_beside_twin(world, shape, overrides)
        for name, shape in SHAPES.items()
        for case, overrides in cases.items()
    }
