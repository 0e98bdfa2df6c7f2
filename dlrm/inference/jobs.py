"""`dlrm predict` and `dlrm evaluate`, as each of their ranks runs them."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor
from tqdm import tqdm

from dlrm.batch import Batch, InputShape
from dlrm.checkpoint import Checkpoint, RunFolder
from dlrm.config import Config, load_config, refuse_unused_keys
from dlrm.data import READING_KEYS, Scan
from dlrm.errors import DlrmError
from dlrm.inference.output import check_output, score_writer
from dlrm.inference.predictor import Predictor
from dlrm.inference.scorer import Scorer
from dlrm.inference.weights import load_model, scoring_config
from dlrm.memory.capacity import free_and_total
from dlrm.model import DTYPES, Model, compute_dtype, import_network
from dlrm.notes import show_notes
from dlrm.parallel.replica import Replica
from dlrm.parallel.world import World
from dlrm.tasks import output_names

Job = dict[str, Any]
"""A command's flags by name."""

_HARDWARE_KEYS = ("kernels", "replay", "tables.placement", "tables.shard_above_rows")
_MAX_REPLICATED_SHARE = 0.9
"""The share of a GPU's free memory that whole tables may take before they are sharded."""


def evaluate_file(world: World, job: Job) -> dict[str, Any]:
    return _predictor(world, job).evaluate(job["file"], job["by"], job["user"], job["batch_size"])


def predict_file(world: World, job: Job) -> int:
    """Writes the scores, and returns how many there are."""
    out, keep = job["out"], job["keep"]
    predictor = _predictor(world, job, splits_input=True)
    encoder, rows = predictor.encoder, 0
    names = [*keep, *output_names(encoder.tasks)]
    if len(set(names)) < len(names):
        raise DlrmError(f"the output's columns would repeat a name: {', '.join(names)}")
    ranks = world if world.size > 1 and not isinstance(predictor, _InLockstep) else None
    scan = Scan(
        encoder, job["file"], labelled=False, keep=keep, settings=predictor.reading, ranks=ranks
    )
    check_output(out, names, job["file"], scan.source, encoder.settings.feature_columns())
    tables: Iterator[pa.Table] = (
        pa.table([*kept.columns, *predictor.outputs(logits).values()], names=names)
        for logits, _, kept in predictor.scored(scan, job["batch_size"])
    )
    with ExitStack() as stack:
        if world.is_leader:
            write = stack.enter_context(score_writer(out, names, encoder.settings.list_separator))
            bar = stack.enter_context(
                tqdm(unit=" rows", unit_scale=True, disable=None, leave=False)
            )
        for table in _in_turn(world, tables) if ranks else tables:
            rows += len(table)
            if world.is_leader and len(table):
                write(table)
                bar.update(len(table))
        if world.is_leader and not rows:
            no_text = [pa.array([], pa.string())] * len(keep)
            write(pa.table([*no_text, *predictor.outputs(predictor.no_logits()).values()], names))
    if ranks:
        scan.sum_up()
    predictor.log_notes(scan)
    return rows


def _in_turn(world: World, tables: Iterator[pa.Table]) -> Iterator[pa.Table]:
    """On rank 0, every rank's first table, then every rank's second, and so on."""
    while True:
        sink = pa.BufferOutputStream()
        if (table := next(tables, None)) is not None:
            with pa.ipc.new_stream(sink, table.schema) as writer:
                writer.write(table)
        sent = torch.from_numpy(np.array(sink.getvalue(), np.uint8)).to(world.device)
        if not any(sizes := world.all_gather(len(sent))):
            return
        counts = sizes if world.is_leader else [0] * world.size
        received = sent.new_empty(sum(counts))
        world.all_to_all_async(sent, [len(sent)] + [0] * (world.size - 1), received, counts)()
        for part in received.cpu().split([size for size in counts if size] or 1):
            if len(part):
                yield pa.ipc.open_stream(pa.py_buffer(part.numpy())).read_all()


class _InLockstep(Predictor):
    """Every rank is given every batch, and scores its share of it."""


def _predictor(world: World, job: Job, splits_input: bool = False) -> Predictor:
    show_notes(enabled=world.is_leader)
    network = import_network(job["model"])
    with world.heartbeat():
        best = str(RunFolder(job["run"]).best().path) if world.is_leader else None
    checkpoint = Checkpoint(Path(world.broadcast(best)))
    encoder, config = checkpoint.encoder(), _configured(checkpoint, job["set"])
    shape, reading = encoder.shape, load_config(None, job["set"]).data
    refuse_unused_keys(config, shape.dense, has_data=True, saved=[checkpoint.config().flatten()])
    if _wants_sharding(shape, config, world, job["quantize"]):
        model = Model(shape, config, network)
        model.compute_dtype = compute_dtype(job["precision"], config.kernels, world.device)
        model.logit_shift = checkpoint.logit_shift
        replica = Replica(model, world, sharded=True)
        with world.heartbeat():
            checkpoint.restore({"weights": replica.weights()})
        logits = _gathered(world, replica.score)
    else:
        with world.heartbeat():
            model = load_model(checkpoint, shape, config, world.device, network, job["quantize"])
        scorer = Scorer(model, job["precision"])
        if splits_input:
            return Predictor(model, encoder, scorer.logits, world.device, reading)
        logits = _gathered(world, lambda batch: scorer.logits(batch[world.local_slice(len(batch))]))
    return _InLockstep(model, encoder, logits, world.device, reading)


def _configured(checkpoint: Checkpoint, overrides: dict[str, Any]) -> Config:
    config = load_config(scoring_config(checkpoint), overrides)
    allowed = [*_HARDWARE_KEYS, *(f"data.{key}" for key in READING_KEYS)]
    for key in overrides.keys() - set(allowed):
        raise DlrmError(f"{key} was fixed by training; scoring takes {', '.join(allowed)}")
    return config


def _wants_sharding(
    shape: InputShape, config: Config, world: World, quantization: str | None
) -> bool:
    placement = config.tables.placement
    if placement == "sharded" and quantization:
        raise DlrmError("--quantize works on whole tables: drop it or tables.placement=sharded")
    # CPU processes share one mapped copy, so only GPUs can gain from sharding.
    if placement != "auto" or world.size == 1 or quantization or world.device.type == "cpu":
        return placement == "sharded"
    free = min(world.all_gather(free_and_total(world.device, world.local_size)[0]))
    values = sum(table.rows for table in shape.tables) * config.model.table_dim
    return values * DTYPES[config.tables.dtype].itemsize > _MAX_REPLICATED_SHARE * free


def _gathered(world: World, share_logits: Callable[[Batch], Tensor]) -> Callable[[Batch], Tensor]:
    """A whole batch's logits, from each device's share of them."""
    return lambda batch: world.all_gather_rows(share_logits(batch))
