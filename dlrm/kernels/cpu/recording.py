"""A CPU's counterpart of a CUDA graph: it records kernel launches and torch operations once.

Replaying them skips the modules, autograd and allocation, which take most of a small batch's time.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from dlrm.errors import DlrmError
from dlrm.kernels.cpu.buffers import private_scratch
from dlrm.kernels.cpu.launch import Action, thread_state

_READS_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_aten = torch.ops.aten
_OUT_VARIANTS: dict[object, Callable[..., Tensor]] = {
    _aten.add.Tensor: torch.add,
    _aten.sub.Tensor: torch.sub,
    _aten.mul.Tensor: torch.mul,
    _aten.clamp.default: torch.clamp,
    _aten.pow.Tensor_Scalar: torch.pow,
    _aten.relu.default: functools.partial(torch.clamp_min, min=0),
    _aten.mm.default: torch.mm,
    _aten.addmm.default: torch.addmm,
    _aten.cat.default: torch.cat,
    _aten.stack.default: torch.stack,
}
"""The operations that make a step's large tensors."""


class CpuRecorder:
    """What is recorded keeps all its memory, so that each address stays valid."""

    def on_capture_stream(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    @contextlib.contextmanager
    def capturing(self) -> Iterator[None]:
        """Surrounds all the segments of one capture."""
        # Random operations run once while recorded, which must not change what the replay draws.
        with private_scratch(), torch.random.fork_rng([]), _TorchRecorder():
            yield

    def begin(self) -> None:
        self._actions: list[Action] = []
        thread_state.recording = self._actions

    def end(self) -> Action:
        """What replays the work since `begin`, none of which has run."""
        thread_state.recording = None
        return functools.partial(_replay, self._actions)


def _replay(actions: list[Action]) -> None:
    with torch.inference_mode():
        for action in actions:
            action()


class _TorchRecorder(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Skipping it means importing it, which takes seconds.

    def __torch_dispatch__(self, operation: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, recording = kwargs or {}, thread_state.recording
        if recording is None or torch.Tag.inplace_view in operation.tags:
            return operation(*args, **kwargs)
        schema = operation._schema
        writes_and_allocates = schema.is_mutable and any(not r.alias_info for r in schema.returns)
        if writes_and_allocates or _READS_VALUES.intersection(operation.tags):
            raise DlrmError(f"a step with {operation} cannot be replayed: set replay=false")
        # Aliases, since autograd copies a gradient that anything else refers to.
        kept_args, kept_kwargs = tree_map_only(Tensor, Tensor.detach, (args, kwargs))
        call = functools.partial(operation, *kept_args, **kept_kwargs)
        if schema.is_mutable:
            recording.append(call)
            return kwargs.get("out", args[0]) if schema.returns else None
        if operation is _aten.native_batch_norm.default and args[5]:
            # In training it updates the running statistics, though its schema does not say so.
            args = (*args[:3], None, None, *args[5:])
        # This changes nothing that exists, so it can run now to give its results their memory.
        results = operation(*args, **kwargs)
        if _memories(results) - _memories((args, kwargs)) and "empty" not in operation.__name__:
            recording.append(_into(tree_map_only(Tensor, Tensor.detach, results), call))
        return results


def _memories(values: Any) -> set[int]:
    tensors = (value for value in tree_leaves(values) if isinstance(value, Tensor))
    return {tensor.untyped_storage().data_ptr() for tensor in tensors}


def _into(results: Any, call: functools.partial[Any]) -> Action:
    """What repeats `call` and leaves its results in `results`: directly, where torch can."""
    if call.func in (_aten._to_copy.default, _aten.clone.default):
        return functools.partial(results.copy_, call.args[0])
    if call.func in _OUT_VARIANTS:
        return functools.partial(_OUT_VARIANTS[call.func], *call.args, **call.keywords, out=results)
    if isinstance(results, Tensor):
        return lambda: results.copy_(call())
    return lambda: [
        old.copy_(new) for old, new in zip(results, call(), strict=True) if old is not None
    ]
