"""Puts the memory report together."""

import bisect
from dataclasses import replace
from typing import Literal

import torch

from dlrm.batch import InputShape
from dlrm.config import Config
from dlrm.errors import DlrmError
from dlrm.memory.capacity import free_and_total
from dlrm.memory.footprint import Footprint, Mode
from dlrm.memory.memory_report import MemoryReport, Totals
from dlrm.memory.tracing import Tracer
from dlrm.memory.traffic import project_traffic
from dlrm.model import NetworkClass, with_network
from dlrm.parallel.world import device_scope

BATCH_SIZE_WITHOUT_DATA = 2048
MAX_TABLE_ROWS = 2**31 - 1
_MAX_BATCH = 2**31 - 1


def report(
    shape: InputShape,
    config: Config,
    devices: int = 1,
    batch_size: int | None = None,
    capacity_bytes: int | None = None,
    int8: bool = False,
    model: NetworkClass = None,
) -> MemoryReport:
    """What the job needs on each device, for a global batch. It allocates no table.

    `capacity_bytes` is one device's memory, by default that of this host's devices. With `int8`,
    inference reads quantized tables. `model` is the class of a network of one's own.
    """
    has_gpu = config.device != "cpu" and torch.cuda.is_available()
    device: Literal["cpu", "cuda"] = "cuda" if has_gpu or config.device == "cuda" else "cpu"
    if capacity_bytes is None and (has_gpu or device == "cpu"):
        _, capacity_bytes = free_and_total(torch.device(device), devices)
    batch_size = batch_size or config.training.batch_size or BATCH_SIZE_WITHOUT_DATA
    job = Footprint(shape, with_network(config, model), device, devices, False, int8, Tracer(model))
    job = place(job, batch_size, capacity_bytes)
    layers = job.layers(batch_size)

    def totals(mode: Mode) -> Totals:
        return Totals(
            fixed_bytes=sum(getattr(layer, mode).fixed_bytes for layer in layers),
            bytes_per_sample=sum(getattr(layer, mode).bytes_per_sample for layer in layers),
            total_bytes=job.total(mode, batch_size),
            largest_batch=None
            if capacity_bytes is None
            else largest_batch(job, mode, capacity_bytes),
        )

    training = totals("training")
    return MemoryReport(
        device=device,
        devices=devices,
        placement="sharded" if job.sharded else "replicated",
        batch_size=batch_size,
        samples_per_device=job.share(batch_size),
        capacity_bytes=capacity_bytes,
        total_bytes=training.total_bytes,
        training=training,
        inference=totals("inference"),
        traffic=project_traffic(job, batch_size),
        layers=[
            layer.model_copy(update={"name": device_scope(device, rank, devices) + layer.name})
            for rank in range(devices)
            for layer in layers
        ],
    )


def place(job: Footprint, batch_size: int, capacity: int | None) -> Footprint:
    """The job under its `tables.placement`. `auto` shards only when replicas do not fit."""
    for table in job.shape.tables:
        if table.rows > MAX_TABLE_ROWS:
            raise DlrmError(
                f"table {table.name} has {table.rows:,} rows, and the limit is "
                f"{MAX_TABLE_ROWS:,}: lower inputs.table_rows or data.hash_rows"
            )
    replicated, sharded = (replace(job, sharded=choice) for choice in (False, True))
    placement = job.config.tables.placement
    if job.devices == 1 or placement == "replicated":
        return replicated
    if placement == "sharded":
        return sharded
    if capacity is None or replicated.total("training", batch_size) <= capacity:
        return replicated
    return min(replicated, sharded, key=lambda choice: choice.total("training", batch_size))


def largest_batch(job: Footprint, mode: Mode, capacity: int) -> int:
    batches = range(1, _MAX_BATCH + 1)
    return bisect.bisect_right(batches, capacity, key=lambda batch: job.total(mode, batch))
