"""A run's last phase: its best checkpoint learns the rows that were held out to choose it."""

import itertools
import signal

from dlrm.checkpoint import Checkpoint, Progress, RunFolder
from dlrm.data import Store, UnseenRows
from dlrm.errors import StoppedError
from dlrm.notes import log
from dlrm.parallel.signals import on_stop_signals
from dlrm.training.calibration import calibrated
from dlrm.training.divergence import diverged
from dlrm.training.retraining import warm_start
from dlrm.training.saving import save_checkpoint
from dlrm.training.step import Step


def learn_held_out(step: Step, store: Store, run: RunFolder, progress: Progress) -> None:
    """Saves the final checkpoint. Nothing is saved on the way, so a rerun starts the phase anew.

    `step` has the final encoder's shape. The rows get as many passes as the others had.
    """
    config, world, rows = step.model.config, step.world, store.held_out
    batch_size, first = config.training.batch_size, progress.chosen_step
    assert rows and batch_size
    with world.heartbeat():
        warm_start(step, Checkpoint(run.checkpoint_path(first)), store.final_encoder)
    log.info("learning the %s held-out rows, from step %d", f"{len(rows):,}", first)
    unseen = UnseenRows(store.final_encoder, rows, config.training.unknown_rate)
    passes = max(round(first * batch_size / len(store.train)), 1)
    if config.optimizer.decay_steps:  # The run's decay may be spent, so these steps get their own.
        steps = passes * -(-len(rows) // batch_size)
        schedule = {"warmup_steps": 0, "decay_start": first, "decay_steps": steps}
        step.optimizer.config = config.optimizer.model_copy(update=schedule)
    keys = [(config.seed, -1 - number) for number in range(passes)]
    shuffle = config.training.shuffle
    batches = itertools.chain.from_iterable(
        rows.batches(batch_size, 0, key if shuffle else None, unseen.editor(*key), world.share)
        for key in keys
    )
    signals = [0]
    with on_stop_signals(signals.append):
        # A run that --max-steps kept short stays short.
        limited = itertools.islice(batches, first if config.training.max_steps else None)
        routes = step.replica.routed(limited, training=True, vote=lambda: signals[-1])
        for number, routed in enumerate(routes, first):
            step(routed, number)
            if stop := routed.vote:
                name = signal.Signals(stop).name
                raise StoppedError(f"stopped by {name}; the same command resumes", stop)
        if not step.finite:
            raise diverged(first + int(step.applied) + 1, "the loss on the held-out rows")
        path = run.final_path(progress)
        encoder = calibrated(step, store.final_encoder, [store.train, rows])
        save_checkpoint(step, path, encoder, progress, store.fingerprint)
        with world.heartbeat():
            if world.is_leader:
                run.prune(config.checkpoint.keep)
