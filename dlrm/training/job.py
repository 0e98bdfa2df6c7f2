"""One rank's training job: claims the run folder, gets data and weights ready, runs the loop."""

from contextlib import ExitStack
from pathlib import Path
from typing import Any

from dlrm.checkpoint import Checkpoint, Progress, RunFolder
from dlrm.checkpoint.durable import discard, remove
from dlrm.config import Config, load_config, sized_for
from dlrm.data import Encoder, Store, is_current, prepare
from dlrm.errors import DlrmError
from dlrm.kernels import kernel_name
from dlrm.memory import choose_placement
from dlrm.model import DLRM
from dlrm.notes import log, show_notes, tell
from dlrm.parallel.replica import Replica
from dlrm.parallel.world import World
from dlrm.training.continuity import (
    check_ranks_agree,
    check_same_settings,
    inherit,
)
from dlrm.training.loop import Loop
from dlrm.training.precision import compute_dtype
from dlrm.training.step import Step
from dlrm.training.stopping import is_finished, last_step, ran_out_of_patience


def run_job(world: World, settings: dict[str, Any]) -> dict[str, Any]:
    """Trains until the run in `settings["out"]` is finished, and returns its progress."""
    show_notes(speaking=world.is_leader)
    config = load_config(None, settings)
    check_ranks_agree(world, config.flatten())
    compute_dtype(config, world.device)
    assert config.out
    run = RunFolder(config.out)
    base = RunFolder(config.training.init_from).best() if config.training.init_from else None
    if base is not None:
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
            log.info("%s is finished; raise --epochs or --max-steps to continue it", run.path)
            return progress.model_dump()

        step = _build_step(world, config, store)
        with world.taking_long():
            if saved is None:
                step.initialize(store.train.click_rate, config.training.batch_size or 1)
            if (source := saved or base) is not None:
                source.restore(step.state())
            if world.is_leader:
                run.begin(config, progress.step)
        if saved is not None:
            log.info("resuming from step %d", progress.step)
        Loop(step, store, run, progress).train()
    if ran_out_of_patience(config, progress):
        log.info("stopped early: %d validations brought no gain", progress.stale_validations)
    return progress.model_dump()


def _get_ready(run: RunFolder, config: Config, base: Checkpoint | None) -> tuple[Path, Path | None]:
    """The paths of the store and of any checkpoint to resume."""
    saved = run.newest(verify=True)
    if base and not saved:
        base.verify()
    known = base.encoder() if base else None
    store = (
        _store_to_resume_on(run, config, saved, known)
        if saved
        else prepare(config, run.store, known)
    )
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
        store = prepare(config, run.store if is_current(config, run.store, base) else trial, base)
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
    raised = last_step(config, rows) > last_step(saved.config(), rows)
    if raised and ran_out_of_patience(config, progress):
        progress.stale_validations = 0
    return progress


def _build_step(world: World, config: Config, store: Store) -> Step:
    shape, batch_size = store.encoder.shape, config.training.batch_size
    assert batch_size
    sharded = choose_placement(shape, config, batch_size, world)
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
