"""A benchmark's rows, as a table, as JSON and as a plot."""

import json
from collections.abc import Sequence
from pathlib import Path

from pydantic import BaseModel

from dlrm.bench.plan import PLOT_TITLE, Mode
from dlrm.memory.memory_report import format_bytes
from dlrm.text_table import format_table


class Row(BaseModel):
    """One system in one case, on its slowest device. What cannot be measured is None."""

    system: str
    mode: Mode
    devices: int
    batch_size: int
    ms_per_step: float
    """The median."""
    samples_per_s: float
    ms_quartiles: tuple[float, float]
    steps: int
    data_ms: float
    compute_ms: float | None
    communication_ms: float | None
    bytes_sent: int | None
    peak_bytes: int | None
    zero_activations: float | None = None
    """The share of ReLU outputs that were zero."""
    device: str
    precision: str
    ms_by_precision: dict[str, float] = {}
    """The median of the fastest variant in each precision that was timed."""
    tables: str | None = None
    """How our tables were placed and stored."""
    variant: str | None = None


def fastest(rows: Sequence[Row]) -> list[Row]:
    """Of one case's rows, each system's fastest, with its best time in every precision."""
    best = []
    for system in dict.fromkeys(row.system for row in rows):
        own = sorted((r for r in rows if r.system == system), key=lambda r: -r.ms_per_step)
        times = {row.precision: row.ms_per_step for row in own}
        best.append(own[-1].model_copy(update={"ms_by_precision": times}))
    return best


def to_json(rows: Sequence[Row]) -> str:
    return json.dumps([row.model_dump(mode="json") for row in rows], indent=2)


def to_table(rows: Sequence[Row]) -> str:
    def ms(value: float | None) -> str:
        return "-" if value is None else f"{value:.{3 if value < 10 else 1}f}"

    ours = {(r.mode, r.devices, r.batch_size): r.ms_per_step for r in rows if r.system == "dlrm"}
    columns = ["system", "mode", "devices", "batch", "precision", "ms/step", "quartiles"]
    columns += [
        "samples/s",
        "time vs\ndlrm",
        "data\nms",
        "compute\nms",
        "comm.\nms",
        "peak\nmemory",
    ]
    lines = [
        [
            f"{row.system} ({row.variant})" if row.variant else row.system,
            row.mode,
            str(row.devices),
            f"{row.batch_size:,}",
            row.precision,
            ms(row.ms_per_step),
            "-".join(map(ms, row.ms_quartiles)),
            f"{row.samples_per_s:,.0f}",
            f"{row.ms_per_step / ours[row.mode, row.devices, row.batch_size]:.2f}x",
            *map(ms, (row.data_ms, row.compute_ms, row.communication_ms)),
            format_bytes(row.peak_bytes or 0),
        ]
        for row in rows
    ]
    return format_table(columns, lines)


def plot(rows: Sequence[Row], path: Path) -> None:
    """Time and rate against batch size: a column for each mode, a line per system and count."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import LogLocator

    modes, systems, counts = (
        list(dict.fromkeys(getattr(row, key) for row in rows))
        for key in ("mode", "system", "devices")
    )
    figure = Figure(figsize=(2.5 + 4 * len(modes), 6), layout="constrained")
    panels = figure.subplots(2, len(modes), sharex="col", squeeze=False)
    for mode, system, devices in dict.fromkeys((r.mode, r.system, r.devices) for r in rows):
        line = [r for r in rows if (r.mode, r.system, r.devices) == (mode, system, devices)]
        line.sort(key=lambda row: row.batch_size)
        batches, count = [row.batch_size for row in line], counts.index(devices)
        precisions = " or ".join(sorted({row.precision for row in rows if row.system == system}))
        style = {
            "color": f"C{systems.index(system)}",
            "linestyle": ["-", "--", ":", "-."][count % 4],
            "marker": "os^Dv"[count % 5],
            "label": f"{system} ({precisions}), {devices} device{'s' * (devices > 1)}",
        }
        times, rates = panels[:, modes.index(mode)]
        spread = [[abs(r.ms_quartiles[side] - r.ms_per_step) for r in line] for side in (0, 1)]
        times.errorbar(batches, [row.ms_per_step for row in line], spread, capsize=3, **style)
        rates.plot(batches, [row.samples_per_s for row in line], **style)
        times.set(title=f"{mode} on {line[0].device}", ylabel="ms per step", yscale="log")
        rates.set(xlabel="global batch size", ylabel="samples per second", xscale="log")
    for panel, mode in zip(panels.flat, modes * 2, strict=True):
        sizes = sorted({row.batch_size for row in rows if row.mode == mode})
        panel.set_xticks(sizes, [f"{size:,}" for size in sizes])
        panel.minorticks_off()
        panel.grid(alpha=0.3)
    for panel in panels[0]:
        panel.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        panel.yaxis.set_major_formatter("{x:g}")
    for panel in panels[1]:
        panel.set_ylim(bottom=0)
        panel.yaxis.set_major_formatter("{x:,.0f}")
    figure.legend(*panels[1, 0].get_legend_handles_labels(), loc="outside right upper")
    figure.savefig(path, dpi=120, metadata={"Title": PLOT_TITLE})
