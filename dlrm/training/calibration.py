"""Makes an amount's predictions right on average where the log is too short for training to.

Few batches hold one of a heavy tail's rare large values, so a run of few steps ends up low.
"""

import copy
from collections.abc import Sequence

import torch

from dlrm.data import Encoder, Samples
from dlrm.metrics import by_task
from dlrm.training.step import Step

_MOST_ROWS, _BATCH = 50_000, 2048


def calibrated(step: Step, encoder: Encoder, learned: Sequence[Samples]) -> Encoder:
    """`encoder`, with each amount scaled to have the labels' mean in these rows. A collective."""
    amounts = [n for n, task in enumerate(encoder.tasks) if task.kind == "amount"]
    if not amounts or sum(map(len, learned)) > _MOST_ROWS:
        return encoder
    replica, world, tasks = step.replica, step.world, list(encoder.tasks)
    sums = torch.zeros(len(tasks), 2, dtype=torch.float64, device=world.device)
    shares = (share for rows in learned for share in rows.batches(_BATCH, share=world.share))
    with step.optimizer.averaged():
        for routed in replica.routed(shares, training=False):
            scored = list(by_task(replica.score_routed(routed), routed.batch))
            for n in amounts:
                logits, batch = scored[n]
                assert batch.labels is not None
                pairs = torch.stack([batch.labels.double(), tasks[n].predict(logits.double())])
                pairs.masked_fill_(batch.labels.isnan(), 0)
                sums[n] += (pairs if batch.weights is None else pairs * batch.weights).sum(1)
    world.all_reduce(sums)
    for n, (observed, predicted) in enumerate(sums.tolist()):
        if observed > 0 and predicted > 0:
            task, ratio = tasks[n], observed / predicted
            tasks[n] = task._replace(mean=task.mean * ratio, ceiling=task.ceiling * ratio)
    result = copy.copy(encoder)
    result.tasks = tuple(tasks)
    return result
