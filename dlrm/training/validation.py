"""Scores the validation rows, each device its share."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dlrm.batch import Batch
from dlrm.data import Store
from dlrm.metrics import Curves, MetricAccumulator, Metrics, ScoreHistogram, by_task, mean_auc
from dlrm.parallel.replica import Replica
from dlrm.parallel.world import World
from dlrm.tasks import Task, by_label

MIN_BATCH = 2048
_BATCHES_PER_VOTE = 32


def validate(
    replica: Replica, store: Store, tasks: Sequence[Task], interrupted: Callable[[], bool]
) -> tuple[dict[str, Any], list[Curves]] | None:
    """The metrics, by label if there are several, and each label's curves.

    They are the same on every rank, or None once `interrupted`, a collective, says so. Unless there
    is just one binary label, each label's metrics have `loss`, its part of the training loss.
    """
    world, config, users = replica.world, replica.model.config, store.valid.users
    task_losses = replica.model.task_losses
    histograms = [ScoreHistogram(world.device, task) for task in tasks]
    sums = torch.zeros(len(tasks) + 1, dtype=torch.float64, device=world.device)
    batch_size = max(config.training.batch_size or 0, MIN_BATCH)
    shares = store.valid.batches(batch_size, share=world.share)
    scored, their_users = [], []
    for number, routed in enumerate(replica.routed(shares, training=False)):
        if number % _BATCHES_PER_VOTE == 0 and interrupted():
            return None
        batch, logits = routed.batch, replica.score_routed(routed) + store.encoder.logit_offset
        for histogram, own in zip(histograms, by_task(logits, batch), strict=True):
            histogram.add(*own)
        assert batch.labels is not None
        weights = logits.new_ones(len(batch)) if batch.weights is None else batch.weights
        if task_losses is not None:
            losses = task_losses(logits, batch.labels).view(len(batch), len(tasks))
            sums[:-1] += weights.double() @ losses.double()
            sums[-1] += weights.sum(dtype=torch.float64)
        if users is not None:
            scored.append(torch.column_stack([logits, batch.labels, weights]))
            their_users.append(
                users[number * batch_size + batch.global_place.first :][: len(batch)]
            )
    metrics, curves = zip(*(each.summary(world.all_reduce) for each in histograms), strict=True)
    if task_losses is not None:
        world.all_reduce(sums)
        *totals, weight = sums.tolist()
        for own_metrics, total in zip(metrics, totals, strict=True):
            own_metrics["loss"] = total / weight if weight and own_metrics["rows"] else None
    for n, task in enumerate(tasks):
        if scored and task.is_binary:
            columns = torch.cat(scored)[:, [n, len(tasks) + n, -1]]
            metrics[n].update(_user_auc(world, columns, np.concatenate(their_users)))
    return by_label(tasks, metrics), list(curves)


def _user_auc(world: World, scored: Tensor, users: np.ndarray) -> Metrics:
    """From this device's logits, labels and weights [rows, 3]. Each user goes to one rank."""
    if world.size > 1:
        owners = users % world.size
        order = owners.argsort(kind="stable")
        sizes = np.bincount(owners, minlength=world.size).tolist()
        counts = [theirs[world.rank] for theirs in world.all_gather(sizes)]

        def exchanged(values: Tensor) -> Tensor:
            sent = values[order].to(world.device)
            received = sent.new_empty(sum(counts), *sent.shape[1:])
            world.all_to_all_async(sent, sizes, received, counts)()
            return received.cpu()

        scored, users = exchanged(scored), exchanged(torch.from_numpy(users)).numpy()
    logits, labels, weights = scored.cpu().T
    accumulator, numbers = MetricAccumulator(), np.unique(users, return_inverse=True)[1]
    accumulator.add(logits, Batch(scored, scored, None, labels, weights), numbers)
    return mean_auc(world.all_gather(accumulator.ranked_groups()))
