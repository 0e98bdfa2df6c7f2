"""The memory report, and its three written forms."""

from typing import Literal, Self

import yaml
from pydantic import BaseModel, ConfigDict

from dlrm.text_table import format_table


class _Record(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class Usage(_Record):
    """A layer's bytes on one device. A sample is one of that device's share of the batch."""

    parameters: int = 0
    gradients: int = 0
    optimizer_state: int = 0
    buffers: int = 0
    activations_per_sample: int = 0
    buffers_per_sample: int = 0
    """The activations' gradients, and what the kernels and the exchange need for each id."""

    @property
    def fixed_bytes(self) -> int:
        return self.parameters + self.gradients + self.optimizer_state + self.buffers

    @property
    def bytes_per_sample(self) -> int:
        return self.activations_per_sample + self.buffers_per_sample


class Layer(_Record):
    name: str
    shape: tuple[int, ...] = ()
    """Its weight's shape on this device."""
    training: Usage
    inference: Usage


class Totals(_Record):
    """One device's bytes: `total_bytes = fixed_bytes + samples_per_device * bytes_per_sample`."""

    fixed_bytes: int
    bytes_per_sample: int
    total_bytes: int
    largest_batch: int | None
    """The largest global batch that fits: 0 if none does, and None if the capacity is unknown."""


class Traffic(_Record):
    """Projected bytes that one device hands to collectives in a training step."""

    dense_all_reduce: int
    rows_all_reduce: int
    rows_all_to_all: int


class MemoryReport(_Record):
    device: Literal["cpu", "cuda"]
    devices: int
    placement: Literal["replicated", "sharded"]
    batch_size: int
    samples_per_device: int
    capacity_bytes: int | None
    total_bytes: int
    """What training needs on each device."""
    training: Totals
    inference: Totals
    traffic: Traffic
    layers: list[Layer]
    """Every device's layers, one device after another."""

    def to_json(self) -> str:
        return self.model_dump_json(indent=2)

    @classmethod
    def from_json(cls, text: str) -> Self:
        return cls.model_validate_json(text)

    def to_yaml(self) -> str:
        return yaml.safe_dump(self.model_dump(mode="json"), sort_keys=False, allow_unicode=True)

    @classmethod
    def from_yaml(cls, text: str) -> Self:
        return cls.model_validate(yaml.safe_load(text))

    def to_table(self) -> str:
        """The first device's layers, which every other device repeats, and then the totals."""
        layers = [
            [
                layer.name,
                " x ".join(f"{size:,}" for size in layer.shape),
                *map(format_bytes, layer.training.model_dump().values()),
                format_bytes(layer.inference.fixed_bytes),
                format_bytes(layer.inference.bytes_per_sample),
            ]
            for layer in self.layers[: len(self.layers) // self.devices]
        ]
        columns = ["layer", "shape", "parameters", "gradients", "optimizer\nstate", "buffers"]
        columns += ["activations\nper sample", "buffers\nper sample"]
        columns += ["inference\nfixed", "inference\nper sample"]
        totals = [
            [
                name,
                *map(format_bytes, (mode.fixed_bytes, mode.bytes_per_sample, mode.total_bytes)),
                "unknown" if mode.largest_batch is None else f"{mode.largest_batch:,}",
            ]
            for name, mode in (("training", self.training), ("inference", self.inference))
        ]
        capacity = (
            "unknown size" if self.capacity_bytes is None else format_bytes(self.capacity_bytes)
        )
        parts = [
            format_table(columns, layers),
            f"{self.devices} {self.device} device(s) of {capacity}, tables {self.placement}, "
            f"batch {self.batch_size:,} ({self.samples_per_device:,} per device)",
            format_table(["per device", "fixed", "per sample", "total", "largest batch"], totals),
        ]
        if self.devices > 1:
            sent = [[name.replace("_", " "), format_bytes(size)] for name, size in self.traffic]
            parts.append(format_table(["projected traffic", "per device and step"], sent))
        return "\n\n".join(parts)


def format_bytes(size: int) -> str:
    """In powers of 1,000, such as `2.16 GB`."""
    for power, unit in (4, "TB"), (3, "GB"), (2, "MB"), (1, "kB"):
        if size >= 0.9995 * 1000**power:
            return f"{size / 1000**power:.3g} {unit}"
    return f"{size} B" if size else "-"
