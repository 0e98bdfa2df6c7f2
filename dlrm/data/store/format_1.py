"""A run of format 1 kept no record of the rows that it learned, but its store still has them."""

import itertools
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from dlrm.data.encode.history import Overlap, Sketch, combine_hashes
from dlrm.data.store.spill import Log, Spill
from dlrm.data.store.store import Store
from dlrm.data.store.writer import Renumbering

if TYPE_CHECKING:
    from dlrm.batch import Batch


def rows_learned(store: Store, spill: Spill, log: Log) -> Sketch:
    """Those of the log's rows that the store's encoder turns into rows of the store."""

    def encoded() -> Iterator[np.ndarray]:
        encode = Renumbering(store.encoder, spill).encode
        return (_hashes(encode(columns).batch()) for columns in log.blocks())

    stored = itertools.chain(store.train.batches(1 << 14), store.valid.batches(1 << 14))
    overlap = Overlap([Sketch.of(map(_hashes, stored))], Sketch.of(encoded()))
    pairs = zip(log.hashes(), encoded(), strict=True)
    return Sketch.of(hashes[~overlap.is_new(own)] for hashes, own in pairs)


def _hashes(batch: "Batch") -> np.ndarray:
    ids = batch.ids.numpy().astype(np.uint64)
    if batch.offsets is not None:
        sums = np.append(np.uint64(0), ids.cumsum())[batch.offsets.numpy()]
        ids = np.diff(sums).reshape(len(batch), -1 if len(batch) else 0)
    return combine_hashes([*batch.dense.numpy().T.view(np.uint32), *ids.T], len(batch))
