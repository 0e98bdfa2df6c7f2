"""One rank's training job: claims the run folder, gets data and weights ready, runs the loop."""

import functools
import gc
import math
from contextlib import ExitStack, nullcontext
from pathlib import Path
from typing import Any

import torch

from dlrm.checkpoint import Checkpoint, Progress, RunFolder
from dlrm.config import Config, load_config
from dlrm.data import Encoder, Store, helping_to_prepare
from dlrm.kernels import kernel_name
from dlrm.memory import choose_placement
from dlrm.model import Model, NetworkClass, compute_dtype, float32_defaults, import_network
from dlrm.notes import log, show_notes
from dlrm.parallel.replica import Replica
from dlrm.parallel.world import World
from dlrm.training.final import learn_held_out
from dlrm.training.loop import Loop
from dlrm.training.resume import check_ranks_agree
from dlrm.training.retraining import warm_start, write_pretrained
from dlrm.training.setup import Setup, set_up
from dlrm.training.step import Step
from dlrm.training.stopping import (
    how_to_continue,
    is_finished,
    limit_was_raised,
    ran_out_of_patience,
)


def run_job(world: World, job: dict[str, Any]) -> dict[str, Any]:
    """Trains until the run is finished, and returns its progress. `dlrm.train` makes the `job`."""
    show_notes(enabled=world.is_leader)
    config, network = load_config(None, job["settings"]), import_network(job["model"])
    check_ranks_agree(world, config.flatten() | {"--model": network and network.__name__})
    compute_dtype(config.training.precision, config.kernels, world.device)
    assert config.out
    run = RunFolder(config.out)

    with ExitStack() as stack:
        # Steps seed torch's generators, and the calling program gets them back as they were.
        stack.enter_context(torch.random.fork_rng([world.device] * (world.device.type == "cuda")))
        stack.enter_context(float32_defaults())
        found, shared = None, world.size > world.local_size
        # One process keeps a host's cores busy, so it takes only each other host's first rank.
        helps = shared and world.rank and not world.rank % world.local_size
        with helping_to_prepare(run.store) if helps else nullcontext(), world.heartbeat():
            if world.is_leader:
                stack.enter_context(run.claimed())
                found = set_up(run, config, network, job["saved_settings"], shared, world.device)
        config, store_path, saved, base = _shared(world, found)
        store = Store.open(store_path, verify=False).sized_by(config.data)  # Rank 0 has verified.
        check_ranks_agree(world, {"the data": store.fingerprint})
        progress = _resumed_progress(saved, config, len(store.train))
        progress.awaits_final = bool(store.held_out and config.training.learn_held_out)
        was_finished = is_finished(config, progress, len(store.train))
        is_sharded = functools.cache(lambda: _place(world, config, store, network))

        def build_step(encoder: Encoder) -> Step:
            sharded, precision = is_sharded(), config.training.precision
            model = Model(encoder.shape, config, network, store.tasks)
            model.compute_dtype = compute_dtype(precision, config.kernels, world.device)
            return Step(Replica(model, world, sharded))

        if not was_finished:
            _train(build_step(store.encoder), store, run, progress, saved, base)
        if progress.awaits_final and not world.broadcast(run.final_path(progress).exists()):
            gc.collect()  # The last step's tables, before the next one's.
            learn_held_out(build_step(store.final_encoder), store, run, progress)
        elif was_finished:
            log.info("%s is finished: %s", run.path, how_to_continue(config, progress))
    return progress.model_dump()


def _shared(world: World, found: Setup | None) -> Setup:
    """Rank 0's setup, on every rank."""
    told = None
    if found:
        checkpoints = [each and str(each.path) for each in (found.saved, found.base)]
        told = found.config.flatten(), str(found.store), checkpoints
    settings, store, paths = world.broadcast(told)
    if found:
        return found
    saved, base = (Checkpoint(Path(path)) if path else None for path in paths)
    return Setup(load_config(None, settings), Path(store), saved, base)


def _train(
    step: Step,
    store: Store,
    run: RunFolder,
    progress: Progress,
    saved: Checkpoint | None,
    base: Checkpoint | None,
) -> None:
    config, world = step.model.config, step.world
    log.info(
        "training %s parameters on %s rows, validating on %s: batch %d, %d x %s, %s kernels, %s",
        f"{sum(math.prod(v.shape) for v in step.replica.weights().values() if v.trained):,}",
        f"{len(store.train):,}",
        f"{len(store.valid):,}",
        config.training.batch_size,
        world.size,
        world.device.type,
        kernel_name(config.kernels, world.device.type),
        str(step.model.compute_dtype).removeprefix("torch."),
    )
    with world.heartbeat():
        if saved is not None:
            saved.restore(step.state())
            step.model.logit_shift = saved.logit_shift
            log.info("resuming from step %d", progress.step)
        elif base is not None:
            warm_start(step, base, store.encoder)
            write_pretrained(step, store, base.encoder())
        else:
            step.initialize(config.training.batch_size or 1)
            write_pretrained(step, store)
        if world.is_leader:
            run.begin(config, progress.step)
    Loop(step, store, run, progress).train()
    if ran_out_of_patience(config, progress):
        log.info("stopped early: %d validations brought no gain", progress.stale_validations)


def _resumed_progress(saved: Checkpoint | None, config: Config, rows: int) -> Progress:
    if saved is None:
        return Progress()
    progress = saved.progress.model_copy()
    if limit_was_raised(saved.config(), config, rows) and ran_out_of_patience(config, progress):
        progress.stale_validations = 0
    return progress


def _place(world: World, config: Config, store: Store, network: NetworkClass) -> bool:
    """Whether tables are sharded. The final encoder's are the largest."""
    assert config.training.batch_size
    if config.tables.placement == "sharded" and world.size == 1:
        log.info("a lone device holds every shard")
    shape = store.final_encoder.shape
    return choose_placement(shape, config, config.training.batch_size, world, network)
