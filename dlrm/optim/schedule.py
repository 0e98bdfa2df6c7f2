"""How the learning and averaging rates change over a run."""

from dlrm.config import OptimizerConfig

_FINAL_FACTOR = 1e-7
_LONGEST_AVERAGE = 1000


def rate_factor(config: OptimizerConfig, step: int) -> float:
    """The share of the full rate at `step`, from 0: linear warm-up, a plateau, quadratic decay."""
    if step < config.warmup_steps:
        return (step + 1) / config.warmup_steps
    decayed = step - max(config.decay_start, config.warmup_steps)
    if not config.decay_steps or decayed < 0:
        return 1.0
    return max(max(1 - decayed / config.decay_steps, 0) ** 2, _FINAL_FACTOR)


def average_rate(step: int) -> float:
    """How far the average moves to the new weights: it spans the last quarter of the run so far.

    The span is capped so that the average never lags far behind the tables, which are not averaged.
    """
    return min(max(4 / (step + 1), 1 / _LONGEST_AVERAGE), 1.0)
