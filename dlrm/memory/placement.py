"""Decides where the tables go, or refuses a job that cannot fit and says what would."""

import bisect
import logging
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from dlrm.batch import InputShape
from dlrm.config import Config, load_config
from dlrm.errors import DlrmError
from dlrm.memory.capacity import free_and_total
from dlrm.memory.estimate import largest_batch, place
from dlrm.memory.footprint import Footprint
from dlrm.memory.memory_report import format_bytes
from dlrm.memory.tracing import Tracer
from dlrm.model import NetworkClass
from dlrm.parallel.world import World

_USABLE = 0.95
"""The share of free memory to count on. The rest is for the allocator and the libraries."""
_MAX_GPUS = 1024
_TABLES_NAMED = 3


def choose_placement(
    shape: InputShape, config: Config, batch_size: int, world: World, network: NetworkClass = None
) -> bool:
    """Whether to shard the tables. Raises if training cannot fit. A collective."""
    free, _ = free_and_total(world.device, world.local_size)
    usable = int(min(world.all_gather(free)) * _USABLE)
    on_gpu = world.device.type == "cuda"
    job = Footprint(
        shape,
        config,
        "cuda" if on_gpu else "cpu",
        world.size,
        sharded=False,
        tracer=Tracer(network),
    )
    several_hosts = world.local_size < world.size
    job = fit(job, batch_size, usable, several_hosts)
    if world.is_leader and world.size > 1 and config.tables.placement == "auto":
        reason = "there are several hosts" if several_hosts else "replicas do not fit"
        logging.getLogger("dlrm").info(
            "tables are %s: each device needs %s of its %s free",
            f"sharded, since {reason}" if job.sharded else "replicated",
            format_bytes(job.total("training", batch_size)),
            format_bytes(usable),
        )
    return job.sharded


def fit(job: Footprint, batch_size: int, usable: int, several_hosts: bool = False) -> Footprint:
    """The job as placed, if it fits in `usable` bytes a device."""
    # What replicas send grows with their number, which the links between hosts cannot take.
    sharded = replace(job, sharded=True)
    prefers_shards = several_hosts and job.config.tables.placement == "auto"
    job = place(job, batch_size, usable)
    if prefers_shards and any(map(sharded.splits, job.tables)):
        job = sharded if sharded.total("training", batch_size) <= usable else job
    needed = job.total("training", batch_size)
    if needed <= usable:
        return job
    lines = [
        f"training needs {format_bytes(needed)} on each device, "
        f"but only {format_bytes(usable)} is free."
    ]
    largest = sorted(job.tables, key=lambda table: -table.rows * table.dim)[:_TABLES_NAMED]
    sizes = [
        f"{table.name} ({table.rows:,} rows, "
        f"{format_bytes(job.table(table, batch_size).training.fixed_bytes)} a device)"
        for table in largest
    ]
    if sizes:
        lines.append(f"The largest tables are {', '.join(sizes)}.")
    if remedies := [f"  {remedy}" for remedy in _remedies(job, batch_size, usable)]:
        lines += ["Any one of these makes it fit:", *remedies]
    else:
        lines.append(
            "No one setting makes it fit: lower several of model.dim, model.bottom, model.top, "
            "data.max_ids and --batch-size. `dlrm memory` shows each layer."
        )
    raise DlrmError("\n".join(lines))


def _remedies(job: Footprint, batch_size: int, usable: int) -> Iterator[str]:
    """Single changes that fit, from those that leave the model alone to those that shrink it."""

    def fits(other: Footprint) -> bool:
        return place(other, batch_size, usable).total("training", batch_size) <= usable

    def changed(settings: dict[str, Any]) -> Footprint:
        return replace(job, config=load_config(job.config, settings))

    def capped(rows: int) -> Footprint:
        tables = tuple(table._replace(rows=min(table.rows, rows)) for table in job.shape.tables)
        return replace(job, shape=job.shape._replace(tables=tables))

    def most(limit: int, build: Callable[[int], Footprint]) -> int:
        return bisect.bisect_left(range(1, limit), True, key=lambda value: not fits(build(value)))

    sharded = changed({"tables.placement": "sharded"})
    if fits(sharded):
        yield "--set tables.placement=sharded"
    elif fits(changed({"tables.placement": "sharded", "tables.shard_above_rows": 0})):
        yield "--set tables.placement=sharded --set tables.shard_above_rows=0"
    elif job.device == "cuda":  # More CPU processes would share the same memory.
        counts = range(job.devices + 1, _MAX_GPUS + 1)
        if devices := next((n for n in counts if fits(replace(sharded, devices=n))), None):
            yield f"--devices {devices} --set tables.placement=sharded"
    if batch := largest_batch(job, "training", usable):
        yield f"--batch-size {batch}"
    is_adagrad = job.config.optimizer.table_rule == "adagrad"
    leaner = {"optimizer.table_name": "rowwise_adagrad"} if is_adagrad else {}
    singles = [settings for settings in (leaner, {"tables.dtype": "bf16"}) if settings]
    fitting = [settings for settings in singles if fits(changed(settings))]
    both = leaner | {"tables.dtype": "bf16"}
    for settings in fitting or ([both] if fits(changed(both)) else []):
        yield " ".join(f"--set {key}={value}" for key, value in settings.items())
    if rows := most(max((table.rows for table in job.shape.tables), default=0), capped):
        # Two leading digits are easier to read, and leave room for the reserved rows.
        rows = rows * 99 // 100
        rows -= rows % 10 ** max(len(str(rows)) - 2, 0)
        if rows and job.config.inputs.table_rows is not None:
            yield f"no size above {rows} in inputs.table_rows"
        elif rows:
            yield f"--set data.max_ids={rows} (or data.hash_rows={rows})"
    # A network of one's own may not take every width, so only the built-in one is tried.
    widths = job.config.model.dim if job.config.model.network is None else 0
    if dim := most(widths, lambda dim: changed({"model.dim": dim})):
        yield f"--set model.dim={dim}"
