"""One rank's part of a benchmark: builds each system once, and times them in interleaved trials."""

import gc
import logging
import math
import pkgutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple, cast

import numpy as np
from pydantic import TypeAdapter

from dlrm.batch import Batch, InputShape
from dlrm.bench.meters import MemoryMeter, StepTime, TimedWorld
from dlrm.bench.ours import Ours
from dlrm.bench.plan import Mode, Plan
from dlrm.bench.results import Row, fastest
from dlrm.bench.synthetic import SyntheticBatches
from dlrm.bench.system import System, UnsupportedError
from dlrm.config import Config, Precision, load_config
from dlrm.errors import DlrmError
from dlrm.kernels import kernels_for
from dlrm.memory import choose_placement
from dlrm.memory.capacity import free_and_total
from dlrm.memory.memory_report import format_bytes
from dlrm.model import DTYPES, compute_dtype, import_network
from dlrm.model.precision import has_bf16, resolve_precision
from dlrm.notes import log, show_notes
from dlrm.optim import state_shapes
from dlrm.parallel.world import World

_PEERS = {
    "pytorch": "dlrm.bench.peers.pytorch:PyTorch",
    "pytorch-per-table": "dlrm.bench.peers.pytorch:PyTorchPerTable",
    "torchrec": "dlrm.bench.peers.torchrec:TorchRec",
    "floor": "dlrm.bench.peers.floor:Floor",
}
_WARM_UP_STEPS = {"cpu": 3, "cuda": 6}
"""A GPU needs more: graphs are captured after a few eager calls."""
_MIN_ROUNDS = 3
_TRIAL_MS = 100
"""A trial is one system's consecutive steps. Short ones spread the machine's drift evenly."""
_MIN_TRIAL_STEPS = 2
_MAX_TRIAL_STEPS = 200
_MAX_TRIAL_BYTES = 2**28
_SAMPLES_FOR_ZEROS = 512


class Candidate(NamedTuple):
    """One way to run a system."""

    system: System
    variant: str | None
    precision: Precision


def run(world: World, job: dict[str, Any]) -> list[dict[str, Any]]:
    """The target of `launch`."""
    shape = TypeAdapter(InputShape).validate_python(job["shape"])
    config, plan = Config.model_validate(job["config"]), Plan.model_validate(job["plan"])
    gc.collect()  # Reference cycles may still hold an earlier benchmark's tables.
    show_notes(world.is_leader)
    with ExitStack() as cleanup:
        # FBGEMM logs to the root logger, which would get a handler and repeat each of our notes.
        logging.root.addHandler(placeholder := logging.NullHandler())
        cleanup.callback(logging.root.removeHandler, placeholder)
        runner = Runner(shape, config, plan, world)
        for system in runner.meters:
            cleanup.callback(system.close)
        return [row.model_dump(mode="json") for row in runner.rows()]


class Runner:
    def __init__(self, shape: InputShape, config: Config, plan: Plan, world: World) -> None:
        if plan.from_host and world.device.type != "cuda":
            raise DlrmError("--from-host needs a GPU: on a CPU, batches are on the host already")
        self.shape, self.config, self.plan, self.world = shape, config, plan, TimedWorld(world)
        self.data = SyntheticBatches(
            shape,
            world.device,
            config.seed,
            plan.uniform,
            plan.ragged,
            max(len(config.data.labels), 1),
        )
        compute_dtype(plan.predict_precision, config.kernels, world.device)  # Refused at once.
        self.meters: dict[System, MemoryMeter] = {}
        kernels_for(config.kernels, world.device.type)  # Loaded now, outside the memory meters.
        network = import_network(plan.model)
        sharded = choose_placement(shape, config, max(plan.batch_sizes), world, network)
        self.ours = self._build_system(partial(Ours, shape, config, plan, self.world, sharded))
        decays = config.optimizer.weight_decay or config.optimizer.table_weight_decay
        if decays and set(plan.peers) - {"floor"}:
            log.info("the peers are spared weight decay")
        for name in plan.peers:
            try:
                peer = self._peer_class(name)
                self._build_system(partial(peer, self.ours.replica))
            except UnsupportedError as reason:
                log.warning("%s is left out: %s", name, reason)

    def rows(self) -> Iterator[Row]:
        """Training comes first, so that scoring sees a model that has learned something."""
        for size in self.plan.batch_sizes if "train" in self.plan.modes else ():
            rows = self._time_case("train", size)
            self.ours.check_finite()
            rows[0].zero_activations = self._zero_share()
            yield from rows
        if "predict" in self.plan.modes:
            zero_share = self._zero_share()
            with self.meters[self.ours].measuring():
                self.ours.start_scoring()
            for size in self.plan.batch_sizes:
                rows = self._time_case("predict", size)
                rows[0].zero_activations = zero_share
                yield from rows

    def _build_system(self, build: Callable[[], Any]) -> Any:
        meter = MemoryMeter(self.world.device)
        with meter.measuring():
            system = build()
        self.meters[system] = meter
        return system

    def _peer_class(self, name: str) -> Callable[..., System]:
        """A peer's class, if it is installed and has room beside those already built."""
        try:
            peer = pkgutil.resolve_name(_PEERS[name])
        except (ImportError, OSError) as error:
            raise UnsupportedError(f"{error} (`make bench` installs it)") from error
        tables = sum(table.rows for table in self.shape.tables), self.config.model.table_dim
        states = state_shapes(self.config.optimizer.table_rule, tables).values()
        needed = 4 * (math.prod(tables) + sum(map(math.prod, states)))
        needed = {"floor": 0, "torchrec": needed // self.world.size}.get(name, needed)
        free = min(
            self.world.all_gather(free_and_total(self.world.device, self.world.local_size)[0])
        )
        if needed > 0.8 * free:
            raise UnsupportedError(f"it needs {format_bytes(needed)} of {format_bytes(free)} free")
        return peer

    def _zero_share(self) -> float | None:
        return self.ours.zero_share(self.data.draw(_SAMPLES_FOR_ZEROS))

    def _time_case(self, mode: Mode, size: int) -> list[Row]:
        """A row for our system, then one for each peer in its fastest variant and precision.

        In each round every candidate runs one trial on the same new batches. The order rotates.
        """
        batches = [self.data.draw(size) for _ in range(_WARM_UP_STEPS[self.world.device.type])]
        candidates = self._warm_up(mode, batches)
        batch_bytes = sum(t.nbytes for t in batches[0].tensors() if t is not None)
        max_steps = min(_MAX_TRIAL_BYTES // batch_bytes, _MAX_TRIAL_STEPS)
        times: dict[Candidate, list[StepTime]] = {candidate: [] for candidate in candidates}
        budget_ms, spent_ms = self.plan.seconds * 1000, 0.0
        steps, rounds = _MIN_TRIAL_STEPS, 0
        while self.world.all_reduce_max(int(rounds < _MIN_ROUNDS or spent_ms < budget_ms)):
            batches = [self.data.draw(size) for _ in range(steps)]
            for candidate in candidates:
                times[candidate] += self._prepare_trial(candidate, mode, batches)()
            candidates.append(candidates.pop(0))
            rounds += 1
            round_ms = sum(
                step.total_ms for step_times in times.values() for step in step_times[-steps:]
            )
            spent_ms += round_ms / len(candidates)
            ideal_steps = (
                min(_TRIAL_MS, budget_ms / _MIN_ROUNDS) * steps * len(candidates) / round_ms
            )
            steps = self.world.all_reduce_max(
                max(min(round(ideal_steps), max_steps), _MIN_TRIAL_STEPS)
            )
        return fastest([self._summarize(c, mode, size, steps) for c, steps in times.items()])

    def _precisions(self, system: System, mode: Mode, size: int) -> tuple[Precision, ...]:
        """A peer tries all that the device has instructions for. The floor takes ours."""
        if system is not self.ours and system.name != "floor":
            return ("fp32", "bf16") if has_bf16(self.world.device) else ("fp32",)
        if mode == "predict":
            return (self.plan.predict_precision,)
        config = load_config(self.config, {"training.batch_size": size})
        return (cast(Precision, resolve_precision(config, self.world.device).training.precision),)

    def _warm_up(self, mode: Mode, batches: list[Batch]) -> list[Candidate]:
        """Warms up each variant that can run the case, and measures each system's peak memory."""
        candidates = []
        for system, meter in self.meters.items():
            try:
                trials = {
                    candidate: self._prepare_trial(candidate, mode, batches)
                    for precision in self._precisions(system, mode, len(batches[0]))
                    for candidate in (
                        Candidate(system, v, precision) for v in system.variants(mode)
                    )
                }
            except UnsupportedError as reason:
                log.warning("%s is left out at batch %d: %s", system.name, len(batches[0]), reason)
                continue
            with meter.measuring():
                for candidate, trial in trials.items():
                    trial()
                    candidates.append(candidate)
        return candidates

    def _prepare_trial(
        self, candidate: Candidate, mode: Mode, batches: list[Batch]
    ) -> Callable[[], list[StepTime]]:
        """Converts the batches to the system's layout, and returns a function that times them."""
        system, variant, precision = candidate
        system.dtype = DTYPES[precision]
        if isinstance(system, Ours):
            system.model.compute_dtype = system.dtype
        works = [system.work(mode, batch, variant) for batch in batches]
        return partial(self.world.time, works, partial(system.feed, mode))

    def _summarize(
        self, candidate: Candidate, mode: Mode, size: int, step_times: list[StepTime]
    ) -> Row:
        (system, variant, precision), world = candidate, self.world
        low, median, high = np.percentile([step.total_ms for step in step_times], [25, 50, 75])
        _, data, communication, sent = np.median(step_times, axis=0)
        # The peers' collectives run inside their libraries, where they cannot be timed apart.
        can_split = system is self.ours or system.name == "floor" or world.size == 1
        stored = "int8" if self.plan.int8 and mode == "predict" else self.config.tables.dtype
        placed = "sharded" if self.ours.sharded else "replicated"
        row = Row(
            system=system.name,
            mode=mode,
            devices=world.size,
            batch_size=size,
            ms_per_step=median,
            samples_per_s=size / median * 1000,
            ms_quartiles=(low, high),
            steps=len(step_times),
            data_ms=data,
            compute_ms=median - data - communication if can_split else None,
            communication_ms=communication if can_split else None,
            bytes_sent=round(sent) if can_split else None,
            peak_bytes=None if system.name == "floor" else self.meters[system].peak_bytes,
            device=world.device.type,
            precision=precision,
            tables=f"{placed} {stored}" if system is self.ours else None,
            variant=variant,
        )
        rows = map(Row.model_validate, world.all_gather(row.model_dump(mode="json")))
        return max(rows, key=lambda row: row.ms_per_step)
