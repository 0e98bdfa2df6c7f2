"""A profiler trace whose spans carry the scoped layer names."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from torch.profiler import profile, record_function

from dlrm.notes import log
from dlrm.training.step import Step

PROFILED_STEPS = 10


@contextmanager
def profiled(step: Step, folder: Path) -> Iterator[None]:
    """Traces what runs inside into `folder/rank-N.json`, for Perfetto or chrome://tracing."""
    replica, scope = step.replica, step.world.scope()
    methods: list[tuple[object, str, str]] = [
        *((layer, "forward", name) for name, layer in replica.layers.items()),
        (replica.exchange, "lookup", f"{scope}tables"),
        (replica.exchange, "reduce", f"{scope}tables/reduce"),
        (step.optimizer, "update", f"{scope}optimizer"),
    ]
    with ExitStack() as labels, profile(acc_events=True) as profiler:
        for owner, method, name in methods:
            setattr(owner, method, record_function(name)(getattr(owner, method)))
            labels.callback(delattr, owner, method)
        yield
    folder.mkdir(exist_ok=True)
    profiler.export_chrome_trace(str(folder / f"rank-{step.world.rank}.json"))
    log.info("wrote a profiler trace to %s", folder)
