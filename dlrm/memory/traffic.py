"""Projects what each device sends in a training step."""

import numpy as np

from dlrm.batch import TableShape
from dlrm.memory.footprint import FP32, ROW_INDEX, Footprint
from dlrm.memory.memory_report import Traffic


def project_traffic(footprint: Footprint, batch_size: int) -> Traffic:
    devices, dim = footprint.devices, footprint.config.model.table_dim
    reduced = exchanged = announced = flags = 0.0
    for table in footprint.shape.tables:
        if footprint.splits(table):
            exchanged += distinct_rows(table, footprint.share(batch_size))
        else:
            reduced += distinct_rows(table, batch_size)
            if footprint.sharded:
                flags += table.rows
            else:
                announced += distinct_rows(table, footprint.share(batch_size))
    # Each fetched row costs its index, its values and its gradient, unless its owner is at home.
    per_row = ROW_INDEX + dim * (footprint.stored_size + FP32)
    dense = sum(layer.training.gradients for layer in footprint.dense_layers)
    return Traffic(
        dense_all_reduce=dense * (devices > 1),
        rows_all_reduce=round(reduced * dim * FP32 + flags) * (devices > 1),
        rows_all_to_all=round(
            (exchanged * per_row / devices + announced * ROW_INDEX) * (devices - 1)
        ),
    )


def distinct_rows(table: TableShape, samples: int) -> float:
    """How many rows so many samples touch, on average, when popularity is log-uniform."""
    # Ranks go in bands, one rank wide at the popular end, within which all are about as likely.
    edges = np.unique(np.geomspace(1, table.rows + 1, 2048).round())
    widths = np.diff(edges)
    chances = np.diff(np.log(edges)) / np.log(table.rows + 1) / widths
    return float(widths @ (1 - (1 - chances) ** (samples * table.ids_per_bag)))
