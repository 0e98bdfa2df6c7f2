"""A profiler trace whose spans carry the scoped layer names."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from torch import nn
from torch.profiler import profile, record_function

from dlrm.notes import log
from dlrm.training.step import Step

PROFILED_STEPS = 10


@contextmanager
def profiled(step: Step, folder: Path) -> Iterator[None]:
    """Traces what runs inside into `folder/rank-N.json`, for Perfetto or chrome://tracing."""
    with ExitStack() as hooks, profile(acc_events=True) as profiler:
        for name, layer in step.replica.layers.items():
            _label(layer, name, hooks)
        step.profiling = True
        try:
            yield
        finally:
            step.profiling = False
    folder.mkdir(exist_ok=True)
    profiler.export_chrome_trace(str(folder / f"rank-{step.world.rank}.json"))
    log.info("wrote a profiler trace to %s", folder)


def _label(layer: nn.Module, name: str, hooks: ExitStack) -> None:
    span = ExitStack()

    def enter(*_: object) -> None:
        span.enter_context(record_function(name))

    hooks.enter_context(layer.register_forward_pre_hook(enter))
    hooks.enter_context(layer.register_forward_hook(lambda *_: span.close(), always_call=True))
