"""Scores the validation rows, each device its share."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from dlrm.batch import Batch
from dlrm.data import Store
from dlrm.metrics import Curves, MetricAccumulator, Metrics, ScoreHistogram, mean_auc
from dlrm.parallel.replica import Replica
from dlrm.parallel.world import World

MIN_BATCH = 2048
_BATCHES_PER_VOTE = 32


def validate(
    replica: Replica, store: Store, interrupted: Callable[[], bool]
) -> tuple[Metrics, Curves] | None:
    """The same result on every rank, or None once `interrupted`, a collective, says so."""
    world, config, users = replica.world, replica.model.config, store.valid.users
    histogram = ScoreHistogram(world.device)
    batch_size = max(config.training.batch_size or 0, MIN_BATCH)
    shares = store.valid.batches(batch_size, share=world.share)
    scored, their_users = [], []
    for number, routed in enumerate(replica.routed(shares, training=False)):
        if number % _BATCHES_PER_VOTE == 0 and interrupted():
            return None
        batch, logits = routed.batch, replica.score_routed(routed) + store.encoder.logit_offset
        histogram.add(logits, batch)
        if users is not None and batch.labels is not None:
            weights = torch.ones_like(logits) if batch.weights is None else batch.weights
            scored.append(torch.stack([logits, batch.labels, weights], 1))
            their_users.append(
                users[number * batch_size + batch.global_place.first :][: len(batch)]
            )
    metrics, curves = histogram.summary(world.all_reduce)
    if scored:
        metrics |= _user_auc(world, torch.cat(scored), np.concatenate(their_users))
    return metrics, curves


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
