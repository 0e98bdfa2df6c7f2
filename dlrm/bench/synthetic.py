"""Synthetic batches that never repeat, with skewed ids and labels that can be learned."""

import torch
from torch import Tensor

from dlrm.batch import Batch, InputShape, SequenceShape

_PERMUTATION_PRIME = 2_654_435_761
"""A prime above any table's size, so that multiplying by it permutes the rows."""


class SyntheticBatches:
    """Draws batches on a device. The same seed gives every rank the same ones."""

    def __init__(
        self,
        shape: InputShape,
        device: torch.device,
        seed: int,
        uniform: bool = False,
        ragged: bool = False,
        labels: int = 1,
    ) -> None:
        self.labels = labels
        self.shape, self.device, self.uniform, self.ragged = shape, device, uniform, ragged
        self._generator = torch.Generator(device).manual_seed(seed)
        self._rows = torch.tensor([table.rows for table in shape.tables], device=device).long()
        self._means = torch.tensor([table.ids_per_bag for table in shape.tables], device=device)
        self._one_id_per_bag = not shape.tables or (not ragged and bool((self._means == 1).all()))
        self._slopes = (self._random(shape.dense) - 0.5) * 12 / max(shape.dense, 1) ** 0.5

    def draw(self, samples: int) -> Batch:
        tables = len(self.shape.tables)
        dense = self._random(samples, self.shape.dense)
        if self._one_id_per_bag:
            ids, offsets = self._ids(self._rows.expand(samples, tables)), None
            effects = ids.float().cos().sum(1)
        else:
            uniform = self._random(samples, tables)
            lengths = (
                uniform * (2 * self._means + 1)
                if self.ragged
                else self._means + uniform.clamp(max=0.999)
            )
            lengths = lengths.long()
            offsets = torch.nn.functional.pad(lengths.flatten().cumsum(0), (1, 0))
            ids = self._ids(self._rows.repeat(samples).repeat_interleave(lengths.flatten()))
            sums = torch.nn.functional.pad(ids.float().cos().cumsum(0), (1, 0))
            effects = (sums[offsets].diff().view_as(lengths) / lengths.clamp(min=1).sqrt()).sum(1)
        # Each dense value and each id adds its own effect, and about a quarter of samples click.
        logits = (dense - 0.5) @ self._slopes + effects / max(tables, 1) ** 0.5 - 1.3
        labels = (self._random(samples, self.labels) < logits.sigmoid()[:, None]).float().squeeze(1)
        is_weighted = any(table.weighted for table in self.shape.tables)
        return Batch(
            dense,
            ids,
            offsets,
            labels,
            id_weights=self._random(*ids.shape) if is_weighted else None,
            sequences=tuple(self._history(own, samples) for own in self.shape.sequences),
        )

    def _history(self, sequence: SequenceShape, samples: int) -> Tensor:
        """Of its full length, or if `ragged` of any."""
        table, length = [t.name for t in self.shape.tables].index(sequence.table), sequence.length
        ids = self._ids(self._rows[table].expand(samples, length))
        if not self.ragged:
            return ids
        first = self._random(samples, 1) * (length + 1) - 1
        return ids.where(torch.arange(length, device=self.device) > first, -1)

    def _ids(self, rows: Tensor) -> Tensor:
        """One id for each table size in `rows`."""
        uniform = self._random(*rows.shape, dtype=torch.float64)
        if self.uniform:
            return (uniform * rows).int()
        popularity = (uniform * rows.double().log1p()).exp().long()
        return (popularity * _PERMUTATION_PRIME % rows).int()

    def _random(self, *size: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.rand(size, generator=self._generator, device=self.device, dtype=dtype)
