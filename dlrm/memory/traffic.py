"""Projects what each device sends in a training step."""

import numpy as np

from dlrm.memory.footprint import FP32, ROW_INDEX, Footprint
from dlrm.memory.memory_report import Traffic


def project_traffic(footprint: Footprint, batch_size: int) -> Traffic:
    devices, share = footprint.devices, footprint.share(batch_size)
    reduced = exchanged = announced = 0.0
    for table in footprint.tables:
        gradient = 0 if table.frozen else table.dim * FP32
        if footprint.splits(table):
            # Each fetched row costs its index, its values and its gradient.
            per_row = ROW_INDEX + table.dim * footprint.stored_size + gradient
            exchanged += distinct_rows(table.rows, share * table.ids) * per_row
        elif not table.frozen:
            reduced += distinct_rows(table.rows, batch_size * table.ids) * gradient
            if footprint.sharded:
                reduced += table.rows  # A flag each.
            else:
                announced += distinct_rows(table.rows, share * table.ids) * ROW_INDEX
    dense = sum(layer.training.gradients for layer in footprint.dense_layers)
    return Traffic(
        dense_all_reduce=dense * (devices > 1),
        rows_all_reduce=round(reduced) * (devices > 1),
        # A device owns its part of the rows that it fetches.
        rows_all_to_all=round((exchanged / devices + announced) * (devices - 1)),
    )


def distinct_rows(rows: int, ids: float) -> float:
    """How many of a table's rows so many ids touch, on average, when popularity is log-uniform."""
    # Ranks go in bands, one rank wide at the popular end, within which all are about as likely.
    edges = np.unique(np.geomspace(1, rows + 1, 2048).round())
    widths = np.diff(edges)
    chances = np.diff(np.log(edges)) / np.log(rows + 1) / widths
    return float(widths @ (1 - (1 - chances) ** ids))
