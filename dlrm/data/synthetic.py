"""A Criteo-like click log whose true probabilities are known."""

import functools
import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow import csv

from dlrm.auc import auc
from dlrm.data.read.csv_dialect import CRITEO_COLUMNS, CRITEO_NUMERIC
from dlrm.data.read.files import CODECS
from dlrm.data.schema.column_parsers import hex_text
from dlrm.data.threads import map_ahead
from dlrm.durable import staged
from dlrm.errors import DlrmError

# fmt: off
_DISTINCT_IDS = (
    1460, 583, 10131227, 2202608, 305, 24, 12517, 633, 3, 93145, 5683, 8351593, 3194,
    27, 14992, 5461306, 10, 5652, 2173, 4, 7046547, 18, 15, 286181, 105, 142572,
)
# fmt: on
_PAIRS = ((5, 13), (16, 21), (8, 22), (19, 24))
_SOMETIMES_MISSING = (2, 3, 11, 15, 18, 20, 23, 25)
_EFFECTIVE_IDS = 32
"""Only a column's most popular ids move the logit, so that a modest log can teach all of them."""
_BLOCK_ROWS, _LOGIT_BINS = 32_768, 1 << 16


def generate(path: str | Path, rows: int, seed: int = 0, force: bool = False) -> float:
    """Writes the log, and returns the AUC of the true probabilities on it (NaN for one class).

    The seed draws the rows. The model behind them is always the same.
    """
    if rows < 1 or seed < 0:
        raise DlrmError("the number of rows must be positive, and the seed not negative")
    path = Path(path).expanduser()
    if not force and (path.exists() or path.is_symlink()):
        raise DlrmError(f"{path} already exists: choose another name, or add --force to replace it")
    if path.exists() and not path.is_file():
        raise DlrmError(f"{path} is not a regular file")
    by_logit = np.zeros((2, _LOGIT_BINS), np.int64)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with staged(path) as partial, _writing(partial, path) as (render, write):

            def make(start: int) -> tuple[Any, np.ndarray]:
                generator = np.random.default_rng([seed, start])
                table, logits = _draw_rows(generator, min(_BLOCK_ROWS, rows - start))
                bins = np.clip((logits / 32 + 0.5) * _LOGIT_BINS, 0, _LOGIT_BINS - 1).astype(int)
                return render(table), table["label"].to_numpy().astype(int) * _LOGIT_BINS + bins

            for block, bins in map_ahead(make, range(0, rows, _BLOCK_ROWS)):
                write(block)
                by_logit += np.bincount(bins, minlength=by_logit.size).reshape(2, -1)
    except OSError as error:
        raise DlrmError(f"cannot write {path}: {error}") from None
    best = auc(by_logit[1].astype(float), by_logit[0].astype(float))
    return math.nan if best is None else best


@contextmanager
def _writing(partial: Path, path: Path) -> Iterator[tuple[Any, Any]]:
    """A function that renders a table on any thread, and one that writes the result."""
    if path.suffix == ".parquet":
        schema = _draw_rows(np.random.default_rng(0), 1)[0].schema
        with pq.ParquetWriter(partial, schema) as writer:
            yield (lambda table: table), writer.write_table
        return
    headed = ".csv" in path.suffixes[-2:]
    options = csv.WriteOptions(
        include_header=False, delimiter="," if headed else "\t", quoting_style="none"
    )

    def render(table: pa.Table) -> pa.Buffer:
        sink = pa.BufferOutputStream()
        csv.write_csv(table, sink, options)
        return sink.getvalue()

    with pa.output_stream(str(partial), CODECS.get(path.suffix[1:].lower())) as stream:
        if headed:
            stream.write(",".join(CRITEO_COLUMNS).encode() + b"\n")
        yield render, stream.write


@functools.cache
def _planted() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Popular ids' effects and factors (the last stands for all others), and numbers' slopes."""
    generator = np.random.default_rng(20190531)
    shape = len(_DISTINCT_IDS), _EFFECTIVE_IDS + 1
    effects = generator.normal(0, 0.22, shape)
    factors = generator.normal(0, 0.55, (*shape, 2))
    effects[:, -1] = factors[:, -1] = 0
    return effects, factors, generator.normal(0, 0.2, len(CRITEO_NUMERIC))


def _draw_rows(generator: np.random.Generator, rows: int) -> tuple[pa.Table, np.ndarray]:
    effects, factors, slopes = _planted()
    logits, columns, popular = np.full(rows, -1.6), [], []
    for n, slope in enumerate(slopes):
        typical = 1 + n % 4
        counts = np.expm1(np.abs(typical + 1.2 * generator.standard_normal(rows, np.float32)))
        counts = counts.astype(np.int32)
        missing = generator.random(rows, np.float32) < 0.1 * (n % 3)
        logits += slope * (np.log1p(counts * ~missing) - typical)
        columns.append(pa.array(counts, mask=missing))
    for n, distinct in enumerate(_DISTINCT_IDS):
        ranks = np.exp(generator.random(rows) * math.log(distinct + 1)).astype(np.uint32) - 1
        missing = generator.random(rows, np.float32) < 0.1 * (n in _SOMETIMES_MISSING)
        popular.append(np.where(missing, _EFFECTIVE_IDS, np.minimum(ranks, _EFFECTIVE_IDS)))
        logits += effects[n].take(popular[n])
        columns.append(_hex_ids(ranks, n, missing))
    for pair in _PAIRS:
        first, second = (factors[n].take(popular[n], axis=0) for n in pair)
        logits += np.einsum("ij,ij->i", first, second)
    labels = (generator.logistic(size=rows) < logits).astype(np.int8)
    return pa.table([labels, *columns], names=CRITEO_COLUMNS), logits


def _hex_ids(ranks: np.ndarray, column: int, missing: np.ndarray) -> pa.Array:
    scrambled = (ranks + np.uint32((column + 1) << 24)) * np.uint32(0x9E3779B1)
    return hex_text(scrambled ^ (scrambled >> 15), missing)
