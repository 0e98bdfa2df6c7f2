"""Our step against ordinary PyTorch loops, which need no recordings."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional

import dlrm
from dlrm.batch import Batch, InputShape, TableShape
from dlrm.config import load_config
from dlrm.model import Model
from dlrm.parallel.launch import launch
from dlrm.parallel.replica import Replica
from dlrm.training.step import Step
from tests.networks import Awkward

SHAPE, DIM = InputShape(3, (TableShape("a", 5), TableShape("b", 40))), 4
OPTIMIZERS = {"sgd": torch.optim.SGD, "adagrad": torch.optim.Adagrad, "adamw": torch.optim.AdamW}


class PlainDLRM(nn.Module):
    def __init__(self):
        super().__init__()
        self.bottom = nn.ModuleDict({"fc1": nn.Linear(3, 6), "fc2": nn.Linear(6, DIM)})
        self.top = nn.ModuleDict({"fc1": nn.Linear(DIM + 3, 5), "fc2": nn.Linear(5, 1)})
        self.first_order = nn.Linear(2 * DIM, 1, bias=False)

    def forward(self, features):
        x = self.bottom.fc2(self.bottom.fc1(features.dense).relu()).relu()
        a, b = features.pooled.unbind(1)
        pairs = torch.stack([(a * x).sum(1), (b * x).sum(1), (b * a).sum(1)], 1)
        hidden = self.top.fc1(torch.cat([x, pairs], 1)).relu()
        return self.top.fc2(hidden) + self.first_order(torch.cat([a, b], 1))


def weighted_batches():
    """Enough of one size to be replayed, and one that leaves a device without a sample."""
    random = torch.Generator().manual_seed(0)
    for size in 9, 9, 9, 9, 1, 9:
        dense, labels, weights = (torch.rand(size, *s, generator=random) for s in ([3], [], []))
        ids = (torch.rand(size, 2, generator=random) * torch.tensor([5, 40])).int()
        yield Batch(dense, ids, None, labels.round(), weights**3)


def difference(world, is_awkward, rule):
    """The largest in any loss, weight or buffer."""
    table_rule, decay = ("adagrad", 0) if rule == "adagrad" else ("sgd", 0.1)
    settings = {"model.dim": DIM, "tables.init": "fan_in"} | (
        {"model.network": "Awkward"} if is_awkward else {"model.bottom": [6], "model.top": [5]}
    )
    optimizer = {"name": rule, "lr": 0.02, "weight_decay": decay, "table_prior": 0}
    optimizer |= {"table_name": table_rule, "table_lr": 0.1}
    config = load_config(None, settings | {"optimizer": optimizer})
    model = Model(SHAPE, config, Awkward if is_awkward else None)
    plain = copy.deepcopy(model.network) if is_awkward else PlainDLRM()
    plain.load_state_dict(model.network.state_dict())
    step = Step(Replica(model, world))
    step.initialize(9)
    table = nn.Parameter(model.tables.weight.detach().clone())
    optimizers = [
        OPTIMIZERS[rule](plain.parameters(), 0.02, weight_decay=decay),
        OPTIMIZERS[table_rule]([table], 0.1),
    ]
    pairs = []
    for number, batch in enumerate(weighted_batches()):
        step(batch, number)
        logits = plain(dlrm.Features(batch.dense, table[batch.ids + torch.tensor([0, 5])]))[:, 0]
        loss = functional.binary_cross_entropy_with_logits(
            logits, batch.labels, batch.weights / batch.weights.sum(), reduction="sum"
        )
        loss.backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        pairs.append((step.replica.flat.loss.clone(), loss))
    pairs += zip(model.network.state_dict().values(), plain.state_dict().values(), strict=True)
    pairs.append((model.tables.weight, table))
    errors = [(a - b).where(a != b, 0).abs().max().detach().float() for a, b in pairs]
    return max(world.all_gather(float(torch.stack(errors).max().nan_to_num(1))))


def differences(world, _):
    return {
        f"{name} {rule}": difference(world, name == "awkward", rule)
        for name in ("dlrm", "awkward")
        for rule in OPTIMIZERS
    }


@pytest.mark.parametrize("devices", [1, 2])
def test_weighted_steps_match_a_plain_loop(devices):
    found = launch(differences, None, devices, "cpu")
    assert len(found) == 6 and max(found.values()) < 1e-5, found
