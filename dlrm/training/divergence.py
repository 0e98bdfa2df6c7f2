"""Finds the layer in which a step first went non-finite."""

import functools

from torch import Tensor, nn

from dlrm.batch import Batch
from dlrm.errors import DlrmError
from dlrm.training.step import Step


def diverged(step_number: int, culprit: str) -> DlrmError:
    return DlrmError(
        f"training diverged at step {step_number}: {culprit} is not finite. No checkpoint holds "
        "those weights. Try a new run with a lower optimizer.lr, or with optimizer.warmup_steps"
    )


def find_culprit(step: Step, batch: Batch, number: int) -> str:
    """Repeats a failed step, which left the weights as they were, and watches every layer."""
    replica, world = step.replica, step.world
    seen: list[tuple[str, bool]] = []

    def watch(what: str, value: Tensor) -> None:
        seen.append((what, bool(value.isfinite().all())))

    def watch_output(name: str, _layer: nn.Module, _inputs: object, output: Tensor) -> None:
        watch(f"the output of {name}", output)

    hooks = [
        layer.register_forward_hook(functools.partial(watch_output, name))
        for name, layer in replica.layers.items()
    ]
    step.set_number(number)
    bags, loss = step.forward(batch)
    for hook in hooks:
        hook.remove()
    seen.insert(0, (f"the output of {world.scope()}tables", bool(bags.isfinite().all())))
    watch(f"the loss after {world.scope()}top", loss)
    replica.zero_gradients()
    loss.backward()
    for name, parameter in reversed(step.model.dense_parameters().items()):
        assert parameter.grad is not None
        watch(f"the gradient of {world.scope()}{name}", parameter.grad.sum())

    in_order = (event for events in zip(*world.gather(seen), strict=True) for event in events)
    summed = f"the sum of the gradients of {world.scope()}bottom and {world.scope()}top"
    return next((what for what, finite in in_order if not finite), summed)
