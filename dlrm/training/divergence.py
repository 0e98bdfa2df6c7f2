"""Finds the layer in which a step first went non-finite."""

import functools
import itertools

from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from dlrm.errors import DlrmError
from dlrm.model import Linear
from dlrm.parallel.routing import Routed
from dlrm.training.step import Step


def diverged(step_number: int, culprit: str) -> DlrmError:
    return DlrmError(
        f"training diverged at step {step_number}: {culprit} is not finite. No checkpoint holds "
        "those weights. Try a new run with a lower optimizer.lr, or with optimizer.warmup_steps"
    )


def first_non_finite(step: Step, routed: Routed, number: int) -> str:
    """Repeats a failed step, which left the weights as they were, and watches every layer."""
    replica, world = step.replica, step.world
    seen: list[tuple[str, bool]] = []

    def watch(what: str, value: Tensor) -> None:
        seen.append((what, bool(value.isfinite().all())))

    def watch_output(name: str, _layer: nn.Module, _inputs: object, output: object) -> None:
        for value in tree_leaves(output):
            if isinstance(value, Tensor):
                watch(f"the output of {name}", value)

    for layer in step.model.modules():
        if isinstance(layer, Linear):
            layer.guarded = False  # So that no ReLU hides where a NaN began.
    hooks = [
        layer.register_forward_hook(functools.partial(watch_output, name))
        for name, layer in replica.layers.items()
    ]
    step.set_number(number)
    replica.fetch_rows(routed)
    sums, _, loss = step.forward(routed.batch)
    for hook in hooks:
        hook.remove()
    seen.insert(0, (f"the output of {world.scope()}tables", all(s.isfinite().all() for s in sums)))
    watch(f"the loss of {world.scope()}network", loss)
    flat = replica.flat
    flat.backward(loss)
    for name, gradient in zip(flat.names[::-1], flat.views(flat.gradient)[::-1], strict=True):
        watch(f"the gradient of {world.scope()}{name}", gradient.sum())

    # A device whose share is empty runs no layer, and so has fewer events.
    in_order = itertools.chain(
        *itertools.zip_longest(*world.all_gather(seen), fillvalue=("", True))
    )
    return next((what for what, finite in in_order if not finite), "the sum of the gradients")
