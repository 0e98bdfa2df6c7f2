"""Replays the recorded runs of Meta's reference DLRM through our training step."""

import json
import re
from pathlib import Path

import numpy as np
import torch

from dlrm.batch import Batch, InputShape, TableShape
from dlrm.config import load_config
from dlrm.model import Model
from dlrm.parallel.replica import Replica
from dlrm.training.step import Step

RECORDINGS = [
    "sgd_dot",
    "sgd_cat_bags",
    "sgd_dot_itself_bags_mse",
    "adagrad_dot_bags",
    "rowwise_adagrad_dot_bags",
    "compact/sgd_quotient_remainder",
    "compact/sgd_mixed_dimensions_bags",
]

REFERENCE_MATHS = {"tables.pooling": "sum", "model.dropout": 0, "model.first_order": False}


def our_name(key):
    if table := re.fullmatch(r"table(\d+)(.*)", key):
        return f"tables/t{table[1]}{table[2].replace('.', ':')}"
    block, number, kind = re.fullmatch(r"(bottom|top)(\d+)\.(\w+)", key).groups()
    return f"{block}/fc{int(number) + 1}/{kind}"


def recorded_batch(recording, step, tables):
    dense, labels = (torch.from_numpy(recording[f"step{step}/{k}"]) for k in ("dense", "labels"))
    columns = [
        np.split(recording[f"step{step}/ids{t}"], recording[f"step{step}/offsets{t}"][1:-1])
        for t in range(tables)
    ]
    bags = [bag for sample in zip(*columns, strict=True) for bag in sample]
    ids = torch.from_numpy(np.concatenate(bags)).int()
    if all(len(bag) == 1 for bag in bags):
        return Batch(dense, ids.view(-1, tables), None, labels)
    return Batch(dense, ids, torch.tensor(np.cumsum([0, *map(len, bags)])), labels)


def replay(world, path, overrides):
    """The largest difference from the recording, and whether all devices hold the same bits."""
    recording = np.load(path)
    settings = json.loads(str(recording["settings"]))
    config = load_config(
        overrides=REFERENCE_MATHS
        | {f"model.{key}": settings[key] for key in ("dim", "interaction", "itself", "loss")}
        | {"model.bottom": settings["bottom"][:-1], "model.top": settings["top"][:-1]}
        | {"optimizer.name": settings["optimizer"], "optimizer.lr": settings["lr"]}
        | overrides
    )
    count = len(settings["table_rows"])
    dims, collisions = (
        settings.get("table_dims", [None] * count),
        settings.get("collisions", [0] * count),
    )
    tables = tuple(
        TableShape(f"t{t}", rows, dim=dims[t], collisions=collisions[t])
        for t, rows in enumerate(settings["table_rows"])
    )
    replica = Replica(
        Model(InputShape(6, tables), config), world, config.tables.placement == "sharded"
    )
    keys = [key.removeprefix("initial/") for key in recording if key.startswith("initial/")]
    assert {our_name(key) for key in keys} == set(replica.weights())
    for key in keys:
        replica.weights()[our_name(key)].write(0, torch.from_numpy(recording[f"initial/{key}"]))

    step, errors, identical = Step(replica), [], True
    for number in range(settings["steps"]):
        batch = recorded_batch(recording, number, len(tables)).map(lambda t: t.to(world.device))
        probabilities = world.all_gather_rows(replica.score(batch)).sigmoid().cpu()
        errors.append(np.abs(probabilities.numpy() - recording[f"step{number}/probabilities"]))
        step(batch, number)
        errors.append(np.abs(float(replica.flat.loss) - recording[f"step{number}/loss"]))
    for key in keys:
        first, *others = replica.fetch(our_name(key)).values()
        errors.append(np.abs(first.numpy() - recording[f"final/{key}"]))
        identical &= all(torch.equal(first, other) for other in others)
    return {"error": float(np.max([np.max(error) for error in errors])), "identical": identical}


def replay_all(world, job):
    """Each recording under each named set of overrides."""
    return {
        f"{name} {case}": replay(world, Path(job["folder"], f"{name}.npz"), overrides)
        for name in RECORDINGS
        for case, overrides in job["cases"].items()
    }
