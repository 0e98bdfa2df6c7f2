"""The update rules: the state that each keeps, and how it changes the network's weights."""

from collections.abc import Callable, Mapping
from typing import Literal, NamedTuple

from torch import Tensor
from torch.optim.adamw import adamw

from dlrm.config import KernelRule, OptimizerName
from dlrm.kernels import Kernels, UpdateRule

Shape = tuple[int, ...]


class DenseUpdate(NamedTuple):
    """One step for some neighbouring parameters, which lie end to end in each flat tensor."""

    weights: Tensor
    gradient: Tensor
    state: Mapping[str, Tensor]
    sizes: list[int]
    """How much of a flat tensor each parameter takes."""
    lr: Tensor
    weight_decay: float
    enabled: Tensor
    """bool scalar. Where it is false nothing may change, whatever the gradient holds."""
    key: Tensor


class Rule(NamedTuple):
    state: Mapping[str, Literal["weight", "row", "parameter"]]
    """Its fp32 state by name, with a value for each weight, table row or whole parameter."""
    update_dense: Callable[[DenseUpdate, Kernels], None]


def _in_kernels(name: KernelRule) -> Callable[[DenseUpdate, Kernels], None]:
    def update(step: DenseUpdate, kernels: Kernels) -> None:
        rule = UpdateRule(name, step.lr, step.weight_decay, step.key)
        kernels.update_dense(step.weights, step.state.get("sum"), step.gradient, rule)

    return update


def _adamw(step: DenseUpdate, _: Kernels) -> None:
    flat = step.weights, step.gradient, step.state["exp_avg"], step.state["exp_avg_sq"]
    weights, gradients, means, squares = (list(tensor.split(step.sizes)) for tensor in flat)
    adamw(
        weights,
        gradients,
        means,
        squares,
        [],
        list(step.state["step"].unbind()),
        fused=True,
        found_inf=(~step.enabled).float(),
        amsgrad=False,
        beta1=0.9,
        beta2=0.999,
        lr=step.lr,
        weight_decay=step.weight_decay,
        eps=1e-8,
        maximize=False,
    )


RULES: dict[OptimizerName, Rule] = {
    "sgd": Rule({}, _in_kernels("sgd")),
    "adagrad": Rule({"sum": "weight"}, _in_kernels("adagrad")),
    # A flat vector has one weight a row, which makes this plain Adagrad.
    "rowwise_adagrad": Rule({"sum": "row"}, _in_kernels("adagrad")),
    "adamw": Rule({"exp_avg": "weight", "exp_avg_sq": "weight", "step": "parameter"}, _adamw),
}


def state_shapes(name: OptimizerName, weights: Shape, parameters: int = 1) -> dict[str, Shape]:
    """The shape of each part of a rule's state, for a tensor that holds so many parameters."""
    shapes = {"weight": weights, "row": weights[:1], "parameter": (parameters,)}
    return {key: shapes[per] for key, per in RULES[name].state.items()}
