"""Makes an amount's predictions right on average, which training leaves to chance.

Few batches hold one of a heavy tail's rare large values, so a run of few steps ends up low. And
the last batches of any run move the level of all its predictions by a few percent.
"""

import copy
import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from dlrm.data import Encoder, Samples
from dlrm.metrics import by_task
from dlrm.tasks import Task
from dlrm.training.step import Step

_SHORT_LOG_ROWS = 50_000
"""A longer log calibrates only its final checkpoint, since each takes a pass over the rows."""
_BATCH, _MOST_BATCHES = 2048, 256
_DRIFT = 0.03
"""How far the level of later rows is expected to lie from that of the training rows."""


def calibrated(step: Step, encoder: Encoder, learned: Sequence[Samples]) -> Encoder:
    """`encoder`, with each amount scaled to have the labels' mean. A collective.

    `learned` is the training rows and, for a final checkpoint, the held-out ones. Those are most
    like the rows to come but are fewer, so each part counts by the inverse of its error's variance.
    """
    tasks = list(encoder.tasks)
    amounts = [n for n, task in enumerate(tasks) if task.kind == "amount"]
    if not amounts or (len(learned) == 1 and len(learned[0]) > _SHORT_LOG_ROWS):
        return encoder
    train, *held_out = (_sums(step, tasks, rows) for rows in learned)
    for n in amounts:
        task, (rows, _, _) = tasks[n], train[n]
        discount = 1 + rows * (_DRIFT * task.mean / task.std) ** 2
        _, observed, predicted = sum((own[n] for own in held_out), train[n] / discount).tolist()
        if observed > 0 and predicted > 0:
            ratio = observed / predicted
            tasks[n] = task._replace(mean=task.mean * ratio, ceiling=task.ceiling * ratio)
    result = copy.copy(encoder)
    result.tasks = tuple(tasks)
    return result


def _sums(step: Step, tasks: Sequence[Task], rows: Samples) -> Tensor:
    """[tasks, 3]: the rows that have the label, and their weighted labels and predictions."""
    replica, world = step.replica, step.world
    sums = torch.zeros(len(tasks), 3, dtype=torch.float64, device=world.device)
    shares = itertools.islice(
        rows.batches(_BATCH, shuffle=(0, 0), share=world.share), _MOST_BATCHES
    )
    with step.optimizer.averaged():
        for routed in replica.routed(shares, training=False):
            for n, (logits, batch) in enumerate(
                by_task(replica.score_routed(routed), routed.batch)
            ):
                assert batch.labels is not None
                is_known = ~batch.labels.isnan()
                pairs = torch.stack([batch.labels.double(), tasks[n].predict(logits.double())])
                pairs.masked_fill_(~is_known, 0)
                sums[n, 0] += is_known.sum()
                sums[n, 1:] += (pairs if batch.weights is None else pairs * batch.weights).sum(1)
    world.all_reduce(sums)
    return sums
