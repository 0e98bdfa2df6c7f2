"""Runs a benchmark on each device count."""

from dlrm.batch import InputShape
from dlrm.bench.plan import Plan
from dlrm.bench.results import Row
from dlrm.config import Config
from dlrm.parallel.launch import launch


def benchmark(shape: InputShape, config: Config, plan: Plan) -> list[Row]:
    """A row for each device count, mode, batch size and system, in that order."""
    job = {
        "shape": shape,
        "config": config.model_dump(mode="json"),
        "plan": plan.model_dump(mode="json"),
    }
    stall_seconds = config.training.stall_seconds
    return [
        Row.model_validate(row)
        for devices in plan.devices
        for row in launch("dlrm.bench.runner:run", job, devices, config.device, stall_seconds)
    ]
