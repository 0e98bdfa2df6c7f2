"""`dlrm.load`: a trained model together with its encoder."""

import copy
import math
import os
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray
from torch import Tensor

from dlrm.batch import Batch
from dlrm.checkpoint import RunFolder
from dlrm.checkpoint.snapshot import SCORING_PARTS
from dlrm.config import DataConfig, DeviceKind, Precision
from dlrm.data import Encoder, Scan
from dlrm.errors import DlrmError
from dlrm.inference.evaluation import Scored, columns_needed, evaluate
from dlrm.inference.scorer import Scorer
from dlrm.inference.weights import Quantization, load_model, scoring_config
from dlrm.model import Model, NetworkClass, import_network
from dlrm.notes import log_note
from dlrm.parallel.prefetch import prefetch
from dlrm.parallel.worker import choose_device
from dlrm.tasks import by_label, output_names, predictions

Rows = Any
"""A path or glob, an Arrow table, a pandas or Polars frame, a dict of columns, or rows as dicts."""

_BURST_BYTES = 1 << 25
_SCALARS = {str, int, float, bool, type(None)}


def default_batch_size(device: torch.device) -> int:
    return 32_768 if device.type == "cuda" else 2048


class Predictor:
    """Scores raw rows. Several threads may call it at once."""

    def __init__(
        self,
        model: Model,
        encoder: Encoder,
        logits: Callable[[Batch], Tensor],
        device: torch.device,
        reading: DataConfig | None = None,
    ) -> None:
        self.model, self.encoder, self.device = model, encoder, device
        self._logits, self.reading = logits, reading
        self._noted: set[str] = set()

    def predict(self, rows: Rows, batch_size: int | None = None) -> Any:
        """Each row's probability of a click, or its predicted number, in order: a float32 array.
        With several labels, a dict of such arrays by label.

        In a dict of columns a lone value stands for a whole column, so a dict of those is one row.
        """
        if isinstance(rows, dict) and set(map(type, rows.values())) <= _SCALARS:
            # One row says nothing about the share of unknown ids, so it need not count them.
            logits = self.score(self.encoder.encode_rows([rows]), batch_size)
        else:
            blocks = [logits for logits, _, _ in self.scan(rows, batch_size=batch_size)]
            logits = torch.cat([self.no_logits(), *blocks])
        return by_label(self.encoder.tasks, list(self.outputs(logits).values()))

    def no_logits(self) -> Tensor:
        """Those of no rows."""
        return torch.empty(0, len(self.encoder.tasks), dtype=torch.float32).squeeze(1)

    def outputs(self, logits: Tensor) -> dict[str, NDArray[np.float32]]:
        """What the logits mean, by output column."""
        tasks = self.encoder.tasks
        values = (own.contiguous().numpy() for own in predictions(tasks, logits))
        return dict(zip(output_names(tasks), values, strict=True))

    def in_memory(self) -> "Predictor":
        """A copy that maps no file, so that its run folder may be overwritten or removed."""
        return copy.deepcopy(self)

    def evaluate(
        self,
        rows: Rows,
        by: str | None = None,
        user: str | None = None,
        batch_size: int | None = None,
    ) -> dict[str, Any]:
        """The metrics on labelled rows, also for each value of `by`, and the AUC per `user`.

        With several labels, a dict of those by label.
        """
        blocks = self.scan(rows, columns_needed(by, user), True, batch_size)
        return evaluate(blocks, self.encoder.tasks, by, user)

    def scan(
        self,
        rows: Rows,
        keep: Sequence[str] = (),
        labelled: bool = False,
        batch_size: int | None = None,
    ) -> Iterator[Scored]:
        """The rows' logits block by block, in flat memory."""
        scan = Scan(self.encoder, rows, labelled=labelled, keep=keep, settings=self.reading)
        yield from self.scored(scan, batch_size)
        self.log_notes(scan)

    def scored(self, scan: Scan, batch_size: int | None = None) -> Iterator[Scored]:
        for batch, kept in _in_bursts(scan) if self.device.type == "cpu" else scan:
            yield self.score(batch, batch_size), batch, kept

    def log_notes(self, scan: Scan) -> None:
        for note in scan.notes:
            # A server would repeat the same few notes for every request.
            kind = re.sub(r"[^a-z]", "", note)[:16]
            if not (scan.source.in_memory and kind in self._noted):
                self._noted.add(kind)
                log_note(note)

    def score(self, block: Batch, batch_size: int | None = None) -> Tensor:
        """The logits of encoded rows, on the CPU."""
        size = default_batch_size(self.device) if batch_size is None else batch_size
        if size < 1:
            raise DlrmError(f"batch_size must be positive, not {size}")
        batches = (block[start : start + size] for start in range(0, max(len(block), 1), size))
        logits = [self._logits(batch) for batch in prefetch(batches, self.device)]
        joined = (logits[0] if len(logits) == 1 else torch.cat(logits)).cpu()
        if math.isnan(joined.numpy().max(initial=0)):
            raise DlrmError("the model gave NaN: its checkpoint is damaged, or its run diverged")
        return joined + self.encoder.logit_offset if self.encoder.logit_offset else joined


def _in_bursts(scan: Scan) -> Iterator[tuple[Batch, pa.Table]]:
    """Reads many blocks, then scores them: scoring's threads stall if reading takes a core."""
    burst, size = [], 0
    for batch, kept in scan:
        burst.append((batch, kept))
        size += batch.dense.nbytes + batch.ids.nbytes + kept.nbytes
        if size >= _BURST_BYTES:
            yield from burst
            burst, size = [], 0
    yield from burst


def load(
    run: str | os.PathLike[str],
    device: DeviceKind = "cpu",
    precision: Precision = "fp32",
    quantize: Quantization = None,
    model: NetworkClass | str = None,
    verify: bool = True,
) -> Predictor:
    """A run's model, or the checkpoint that `run` names, ready to score.

    `model` is the class that the run was trained with, if any. `verify=False` skips the checksums.
    """
    network, place = import_network(model), choose_device(device)
    checkpoint = RunFolder(os.fspath(run)).best(SCORING_PARTS if verify else None)
    encoder, config = checkpoint.encoder(), scoring_config(checkpoint)
    loaded = load_model(checkpoint, encoder.shape, config, place, network, quantize)
    return Predictor(loaded, encoder, Scorer(loaded, precision).logits, place)
