"""What a model predicts: a task for each label. Preparing data uses it, so it imports no torch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np

if TYPE_CHECKING:
    from torch import Tensor


class Task(NamedTuple):
    """A label, and what the network's logit `z` says of it.

    | Kind   | Values                | Prediction                               | Loss          |
    | binary | 0 or 1                | sigmoid(z)                               | cross-entropy |
    | rate   | from 0 to 1           | sigmoid(z)                               | cross-entropy |
    | amount | 0 or more, and spread | mean * exp(z), leveling off at `ceiling` | Poisson       |
    | real   | any others            | mean + std * z                           | squared error |

    Each loss is least where the prediction is the label's mean, so none needs a correction.
    """

    name: str = "label"
    kind: Literal["binary", "rate", "amount", "real"] = "binary"
    mean: float = 0.5
    std: float = 0.5
    ceiling: float = 1.0

    @property
    def is_binary(self) -> bool:
        return self.kind == "binary"

    @property
    def is_probability(self) -> bool:
        return self.kind in ("binary", "rate")

    def predict(self, logits: Tensor) -> Tensor:
        """In the label's own units."""
        if self.kind == "amount":
            return self.ceiling / (1 + (self.ceiling / self.mean - 1) * (-logits).exp())
        return self.mean + self.std * logits if self.kind == "real" else logits.sigmoid()

    def as_rates(self, labels: np.ndarray) -> np.ndarray:
        """The labels in their order, but from 0 to 1, so that no outlier decides an id's rate."""
        if self.kind == "amount":
            return labels.clip(0) / (labels.clip(0) + self.mean)
        if self.kind == "real":
            return (1 + np.tanh((labels - self.mean) / (2 * self.std))) / 2
        return labels


CLICK = Task()


def stated_tasks(binary: Sequence[str], regression: Sequence[str]) -> tuple[Task, ...]:
    """Tasks that are fitted to no data. They give a model its shape, but not its units."""
    tasks = *map(Task, binary), *(Task(name, "real") for name in regression)
    return tasks or (CLICK,)


def is_one_binary(tasks: Sequence[Task]) -> bool:
    return len(tasks) == 1 and tasks[0].is_binary


def output_names(tasks: Sequence[Task]) -> list[str]:
    kinds = ["probability" if task.is_binary else "prediction" for task in tasks]
    if len(tasks) == 1:
        return kinds
    return [f"{kind}_{task.name}" for kind, task in zip(kinds, tasks, strict=True)]


def task_columns(values: Tensor) -> Sequence[Tensor]:
    """Each task's [samples], of logits or labels. Only several tasks have an axis of their own."""
    return values.unbind(1) if values.dim() > 1 else [values]


def predictions(tasks: Sequence[Task], logits: Tensor) -> list[Tensor]:
    return [task.predict(own) for task, own in zip(tasks, task_columns(logits), strict=True)]


def by_label(tasks: Sequence[Task], results: Sequence[Any]) -> Any:
    """A lone task's result as it is, and those of several under their labels."""
    if len(tasks) == 1:
        return results[0]
    return {task.name: result for task, result in zip(tasks, results, strict=True)}
