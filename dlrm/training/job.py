"""One rank's training job: claims the run folder, gets data and weights ready, runs the loop."""

from contextlib import ExitStack
from pathlib import Path
from typing import Any

from dlrm.checkpoint import Checkpoint, Progress, RunFolder
from dlrm.config import Config, load_config, sized_for
from dlrm.data import Encoder, Store, is_current, prepare
from dlrm.durable import discard, remove
from dlrm.errors import DlrmError
from dlrm.kernels import kernel_name
from dlrm.memory import choose_placement
from dlrm.model import DLRM
from dlrm.notes import log, show_notes, tell
from dlrm.parallel.replica import Replica
from dlrm.parallel.world import World
from dlrm.training.continuity import check_ranks_agree, check_same_settings
from dlrm.training.loop import Loop
from dlrm.training.precision import compute_dtype
from dlrm.training.retraining import inherit, warm_start
from dlrm.training.step import Step
from dlrm.training.stopping import (
    how_to_continue,
    is_finished,
    last_step,
    limit_was_raised,
    ran_out_of_patience,
)


def run_job(world: World, settings: dict[str, Any]) -> dict[str, Any]:
    """Trains until the run in `settings["out"]` is finished, and returns its progress."""
    show_notes(speaking=world.is_leader)
    config = load_config(None, settings)
    check_ranks_agree(world, config.flatten())
    compute_dtype(config, world.device)
    assert config.out
    run = RunFolder(config.out)
    base = None
    if config.training.init_from:
        # The leader's choice counts: that run may still be saving better checkpoints.
        base = Checkpoint(world.from_leader(RunFolder(config.training.init_from).best().path))
        config = inherit(base, config)

    with ExitStack() as claim:
        paths = None
        with world.taking_long():
            if world.is_leader:
                claim.enter_context(run.claimed())
                paths = _get_ready(run, config, base)
        store_path, saved_path = world.from_leader(paths)
        store = Store.open(store_path)
        check_ranks_agree(world, {"the data": store.fingerprint})
        config = _resolved(config, store)
        saved = Checkpoint(saved_path) if saved_path else None
        progress = _progress_to_go_on_from(saved, config, len(store.train))
        if is_finished(config, progress, len(store.train)):
            log.info("%s is finished: %s", run.path, how_to_continue(config, progress))
            return progress.model_dump()

        step = _build_step(world, config, store)
        with world.taking_long():
            if saved is not None:
                saved.restore(step.state())
            elif base is not None:
                warm_start(step, base, store)
            else:
                step.initialize(store.train.click_rate, config.training.batch_size or 1)
            if world.is_leader:
                run.begin(config, progress.step)
        if saved is not None:
            log.info("resuming from step %d", progress.step)
        Loop(step, store, run, progress).train()
    if progress.step < last_step(config, len(store.train)):
        log.info("stopped early: %d validations brought no gain", progress.stale_validations)
    return progress.model_dump()


def _get_ready(run: RunFolder, config: Config, base: Checkpoint | None) -> tuple[Path, Path | None]:
    """The paths of the store and of any checkpoint to resume."""
    saved = run.newest()
    if base and not saved:
        base.verify()
    known = base.encoder() if base else None
    store = (
        _store_to_resume_on(run, config, saved, known)
        if saved
        else prepare(config, run.store, known)
    )
    if saved:
        run.forget_damaged_best(saved)
    for note in store.encoder.describe(), *store.notes:
        tell(note)
    return store.path, saved.path if saved else None


def _store_to_resume_on(
    run: RunFolder, config: Config, saved: Checkpoint, base: Encoder | None
) -> Store:
    """Refuses other settings or data, and then leaves the run as it was."""
    check_same_settings(saved, config, resolved=False)
    trial = run.path / "store.new"
    try:
        folder = run.store if is_current(config, run.store, base) else trial
    except DlrmError as error:
        raise DlrmError(f"{error}. To resume without the files, use --train {run.store}") from None
    try:
        store = prepare(config, folder, base)
        check_same_settings(saved, _resolved(config, store), resolved=True)
        if store.fingerprint != saved.data_fingerprint:
            raise DlrmError(
                f"{run.path} was trained on other data: choose another --out, and add "
                f"--init-from {run.path} to start from its model"
            )
    except DlrmError:
        remove(trial)
        raise
    if store.path != trial:
        return store
    if run.store.exists():
        discard(run.store)
    return Store.open(trial.rename(run.store))


def _resolved(config: Config, store: Store) -> Config:
    """`config` with all that the data decided written into it."""
    decided = {f"data.{role}": columns for role, columns in store.encoder.roles().items()}
    config = load_config(config, {"data.label": store.encoder.label, **decided})
    return sized_for(config, len(store.train))


def _progress_to_go_on_from(saved: Checkpoint | None, config: Config, rows: int) -> Progress:
    if saved is None:
        return Progress()
    progress = saved.progress
    if limit_was_raised(saved.config(), config, rows) and ran_out_of_patience(config, progress):
        progress.stale_validations = 0
    return progress


def _build_step(world: World, config: Config, store: Store) -> Step:
    shape, batch_size = store.encoder.shape, config.training.batch_size
    assert batch_size
    sharded = choose_placement(shape, config, batch_size, world)
    if config.tables.placement == "sharded" and world.size == 1:
        log.info("a lone device holds every shard")
    model = DLRM.unallocated(shape, config)
    model.compute_dtype = compute_dtype(config, world.device)
    log.info(
        "training %s parameters on %s rows, validating on %s: batch %d, %d x %s, %s kernels, %s",
        f"{sum(parameter.numel() for parameter in model.parameters()):,}",
        f"{len(store.train):,}",
        f"{len(store.valid):,}",
        batch_size,
        world.size,
        world.device.type,
        kernel_name(config.kernels, world.device.type),
        str(model.compute_dtype).removeprefix("torch."),
    )
    return Step(Replica(model, world, sharded))
