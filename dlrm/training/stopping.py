"""When a run validates, which validation is the best, and when the run is finished."""

import math
from typing import Any

from dlrm.checkpoint import Progress
from dlrm.config import Config
from dlrm.config.training import StopMetric
from dlrm.metrics import each_label, total_loss

_DEFAULT_EPOCHS, _DEFAULT_PATIENCE = 10, 4
_MANY_ROWS = 100_000
_VALIDATIONS_PER_EPOCH = 4
_MIN_STEPS_BETWEEN = 20


def steps_per_epoch(config: Config, rows: int) -> int:
    assert config.training.batch_size
    return math.ceil(rows / config.training.batch_size)


def last_step(config: Config, rows: int) -> int:
    epochs, max_steps = config.training.epochs, config.training.max_steps
    if max_steps and not epochs:
        return max_steps
    steps = (epochs or _DEFAULT_EPOCHS) * steps_per_epoch(config, rows)
    return min(steps, max_steps or steps)


def limit_was_raised(before: Config, now: Config, rows: int) -> bool:
    newly_in_steps = now.training.max_steps is not None and before.training.max_steps is None
    return newly_in_steps or last_step(now, rows) > last_step(before, rows)


def how_to_continue(config: Config, progress: Progress) -> str:
    training = config.training
    if training.max_steps and (progress.step >= training.max_steps or not training.epochs):
        return f"raise --max-steps above {max(training.max_steps, progress.step)} to continue it"
    return f"raise --epochs above {training.epochs or _DEFAULT_EPOCHS} to continue it"


def is_validation_step(config: Config, rows: int, step: int) -> bool:
    """By default at even fractions of an epoch, and at its end, where a model is often best."""
    if config.training.valid_every_steps:
        return step % config.training.valid_every_steps == 0
    epoch = steps_per_epoch(config, rows)
    parts = min(max(epoch // _MIN_STEPS_BETWEEN, 1), _VALIDATIONS_PER_EPOCH)
    return step * parts % epoch < parts


def ran_out_of_patience(config: Config, progress: Progress) -> bool:
    patience = config.training.patience
    if patience is None:  # On many rows, a worse metric is no accident.
        rows = min(own.get("rows") or 0 for own in each_label(progress.best).values())
        is_sure = progress.epoch > 0 and rows >= _MANY_ROWS
        patience = _DEFAULT_PATIENCE // 2 if is_sure else _DEFAULT_PATIENCE
    return 0 < patience <= progress.stale_validations


def is_finished(config: Config, progress: Progress, rows: int) -> bool:
    at_the_end = progress.step >= last_step(config, rows)
    return ran_out_of_patience(config, progress) or (
        at_the_end and progress.validated_step == progress.step
    )


def record_validation(
    progress: Progress, metrics: dict[str, Any], on_schedule: bool, stop_on: StopMetric = "log_loss"
) -> bool:
    """Notes a validation, and tells whether it is the best so far.

    A run's extra validation at its last step is not `on_schedule`. Early stopping ignores it, so
    that a run which is continued stops where an unbroken one would.
    """
    progress.validated_step, loss = progress.step, _loss(metrics, stop_on)
    if loss is None:
        return False
    if on_schedule and (progress.plateau_loss is None or loss < progress.plateau_loss):
        progress.plateau_loss, progress.stale_validations = loss, 0
    elif on_schedule:
        progress.stale_validations += 1
    best_loss = _loss(progress.best, stop_on)
    if best_loss is not None and loss >= best_loss:
        return False
    progress.best_step, progress.best = progress.step, metrics
    return True


def _loss(metrics: dict[str, Any], stop_on: StopMetric) -> float | None:
    """The metric, with a sign that makes lower better. An AUC is the mean over the labels."""
    if stop_on == "log_loss":
        return total_loss(metrics)
    values = [v for own in each_label(metrics).values() if (v := own.get(stop_on)) is not None]
    return -sum(values) / len(values) if values else None
