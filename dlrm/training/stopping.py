"""When a run is finished, and which of its validations is the best."""

import math

from dlrm.checkpoint import Progress
from dlrm.config import Config
from dlrm.metrics import Metrics


def last_step(config: Config, rows: int) -> int:
    training = config.training
    assert training.batch_size
    steps = training.epochs * math.ceil(rows / training.batch_size)
    return min(steps, training.max_steps or steps)


def ran_out_of_patience(config: Config, progress: Progress) -> bool:
    return 0 < config.training.patience <= progress.stale_validations


def is_finished(config: Config, progress: Progress, rows: int) -> bool:
    at_the_end = progress.step >= last_step(config, rows)
    return ran_out_of_patience(config, progress) or (
        at_the_end and progress.validated_step == progress.step
    )


def record_validation(progress: Progress, metrics: Metrics, on_schedule: bool) -> bool:
    """Notes a validation, and tells whether it is the best so far.

    A run's extra validation at its last step is not `on_schedule`. Early stopping ignores it, so
    that a run which is continued stops where an unbroken one would.
    """
    progress.validated_step, loss = progress.step, metrics["log_loss"]
    if loss is None:
        return False
    if on_schedule and (progress.plateau_loss is None or loss < progress.plateau_loss):
        progress.plateau_loss, progress.stale_validations = loss, 0
    elif on_schedule:
        progress.stale_validations += 1
    best_loss = progress.best.get("log_loss")
    if best_loss is not None and loss >= best_loss:
        return False
    progress.best_step, progress.best = progress.step, metrics
    return True
