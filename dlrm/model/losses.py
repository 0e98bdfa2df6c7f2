"""The loss of several labels, or of a number."""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from dlrm.errors import DlrmError
from dlrm.tasks import Task


class TaskLosses(nn.Module):
    """Logits and labels [..., tasks] -> weighted losses [..., tasks], 0 where a label is NaN.

    With the target `t = (label - center) / unit`, a real's loss is `(z - t)² / 2`. The others' is
    `height * softplus(z + shift) - t * z`: the cross-entropy of `label / ceiling`, which is the
    Poisson loss well below the ceiling, and has a bounded gradient above it.
    """

    constants: Tensor

    def __init__(self, tasks: Sequence[Task], weights: Mapping[str, float]) -> None:
        super().__init__()
        names = [task.name for task in tasks]
        if unknown := [name for name in weights if name not in names]:
            raise DlrmError(
                f"model.label_weights names {unknown[0]!r}, but the labels are {', '.join(names)}"
            )
        self._has_reals = any(task.kind == "real" for task in tasks)
        constants = [_constants(task, weights.get(task.name, 1.0)) for task in tasks]
        table = torch.tensor(constants, dtype=torch.float32).T.contiguous()
        self.register_buffer("constants", table, persistent=False)

    def forward(self, logits: Tensor, labels: Tensor) -> Tensor:
        center, unit, height, shift, weight = self.constants.unbind()
        targets = ((labels - center) / unit).nan_to_num()
        losses = height * functional.softplus(logits + shift) - targets * logits
        if self._has_reals:
            losses = losses.where(height > 0, (logits - targets).square() / 2)
        return losses * (weight * ~labels.isnan())


def _constants(task: Task, weight: float) -> tuple[float, ...]:
    """A number's weight is scaled so that its gradient starts as large as an even coin's."""
    if task.kind == "amount":
        height = task.ceiling / task.mean
        return 0, task.mean, height, -math.log(height - 1), weight * task.mean / (2 * task.std)
    if task.kind == "real":
        return task.mean, task.std, 0, 0, weight / 2
    return 0, 1, 1, 0, weight
