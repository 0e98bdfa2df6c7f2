"""The training loop, and what happens between its steps."""

import itertools
import math
import signal
import time
from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing, contextmanager
from typing import Any

from dlrm.batch import Batch
from dlrm.checkpoint import Checkpoint, Progress, RunFolder
from dlrm.config import Config
from dlrm.data import Store, UnseenRows
from dlrm.errors import StoppedError
from dlrm.metrics import total_loss
from dlrm.optim import rate_factor
from dlrm.parallel.signals import on_stop_signals
from dlrm.training.calibration import calibrated
from dlrm.training.divergence import diverged, first_non_finite
from dlrm.training.profile import PROFILED_STEPS, profiled
from dlrm.training.reporter import Reporter
from dlrm.training.saving import save_checkpoint
from dlrm.training.step import Step
from dlrm.training.stopping import (
    is_finished,
    is_validation_step,
    last_step,
    record_validation,
    steps_per_epoch,
)
from dlrm.training.validation import validate

_SAVE = 1
"""A rank's vote for a checkpoint. A signal's number, which is higher, is a vote to stop as well."""


class Loop:
    """Trains from `progress` until the run is finished. Every rank runs one, in lockstep."""

    def __init__(self, step: Step, store: Store, run: RunFolder, progress: Progress) -> None:
        self.step, self.store, self.run, self.progress = step, store, run, progress
        self.world = step.world
        self.config: Config = step.model.config
        assert self.config.training.batch_size
        self.batch_size = self.config.training.batch_size
        self.last_step = last_step(self.config, len(store.train))
        self._unseen = UnseenRows(store.encoder, store.train, self.config.training.unknown_rate)
        self._first_step = self._logged_step = progress.step
        self._unlogged_samples = 0
        self._saved_at = time.monotonic()
        self._signal = 0
        """The signal that this rank got."""
        self._stop_signal = 0
        """The signal that all ranks have agreed to stop for."""
        self._stopped_by_callback = False
        self._reporter: Reporter | None = None

    def train(self) -> None:
        progress = self.progress
        with ExitStack() as stack, ExitStack() as profiler:
            stack.enter_context(on_stop_signals(lambda number: setattr(self, "_signal", number)))
            if self.world.is_leader:
                self._reporter = Reporter(self.run.path, self.config, progress, self.last_step)
                stack.callback(self._reporter.close)
            if self.config.training.profile:
                profiler.enter_context(profiled(self.step, self.run.path / "profile"))
            if progress.step and self._validation_is_due():
                self._after_step(vote=0)
            shares = stack.enter_context(closing(self._shares(progress.epoch, progress.rows)))
            routes = self.step.replica.routed(shares, training=True, vote=self._vote)
            while not self._is_finished():
                routed = next(routes)
                self.step(routed, progress.step)
                self._advance(routed.batch.global_place.total)
                if progress.step == self._first_step + PROFILED_STEPS:
                    profiler.close()
                self._after_step(routed.vote)

    def _shares(self, first_epoch: int, start: int) -> Generator[Batch, None, None]:
        """This device's part of each batch from there on, without end."""
        for epoch in itertools.count(first_epoch):
            key = self.config.seed, epoch
            shuffle, edit = key if self.config.training.shuffle else None, self._unseen.editor(*key)
            yield from self.store.train.batches(
                self.batch_size, start, shuffle, edit, self.world.share
            )
            start = 0

    def _advance(self, samples: int) -> None:
        progress = self.progress
        progress.step += 1
        progress.rows += samples
        self._unlogged_samples += samples
        if progress.rows == len(self.store.train):
            progress.epoch, progress.rows = progress.epoch + 1, 0

    def _after_step(self, vote: int) -> None:
        if vote > _SAVE:
            self._stop_signal = vote
        step, every_steps = self.progress.step, self.config.checkpoint.every_steps
        saving = bool(vote) or bool(every_steps and step % every_steps == 0)
        validating = self._validation_is_due()
        if validating or step % self.config.training.log_every_steps == 0:
            self._log()
        metrics = None
        if validating:
            with self._untimed():
                metrics = self._validate()
            self._agree_to_stop()  # The run may end here, before another vote arrives.
        is_best = metrics is not None and self.progress.best_step == step
        saving |= is_best or bool(self._stop_signal) or self._is_finished()
        if saving:
            self._save()
        # After the save, since a callback may raise.
        if metrics is not None and self._callback_stops(metrics) and not saving:
            self._save()
        if self._stop_signal:
            name = signal.Signals(self._stop_signal).name
            message = f"stopped by {name} and saved at step {step}; the same command resumes"
            raise StoppedError(message, self._stop_signal)

    def _vote(self) -> int:
        """What this rank wants. It travels with a batch, so all ranks act at the same step."""
        minutes = (time.monotonic() - self._saved_at) / 60
        if self.world.is_leader and minutes > self.config.checkpoint.every_minutes:
            self._saved_at = math.inf  # Asked once, though the answer takes a few steps.
            return self._signal or _SAVE
        return self._signal

    def _agree_to_stop(self) -> bool:
        self._stop_signal = self.world.all_reduce_max(self._signal)
        return bool(self._stop_signal)

    def _is_finished(self) -> bool:
        return self._stopped_by_callback or is_finished(
            self.config, self.progress, len(self.store.train)
        )

    def _validation_is_due(self) -> bool:
        step = self.progress.step
        is_wanted = self._on_schedule() or step >= self.last_step
        return is_wanted and step != self.progress.validated_step

    def _on_schedule(self) -> bool:
        return is_validation_step(self.config, len(self.store.train), self.progress.step)

    def _check_finite(self) -> None:
        if not self.step.finite:
            number = self._first_step + int(self.step.applied)
            epoch, batches = divmod(number, steps_per_epoch(self.config, len(self.store.train)))
            share = next(self._shares(epoch, batches * self.batch_size))
            [routed] = self.step.replica.routed([share], training=True)
            raise diverged(number + 1, first_non_finite(self.step, routed, number))

    def _log(self) -> None:
        self._check_finite()
        steps, optimizer = self.progress.step - self._logged_step, self.config.optimizer
        if self._reporter and steps:
            lr = optimizer.rates[0] * rate_factor(optimizer, self.progress.step - 1)
            self._reporter.training(float(self.step.loss_sum) / steps, self._unlogged_samples, lr)
        self.step.loss_sum.zero_()
        self._logged_step, self._unlogged_samples = self.progress.step, 0

    def _validate(self) -> dict[str, Any] | None:
        """The metrics, unless a signal puts the validation off until the run resumes."""
        tasks = calibrated(self.step, self.store.encoder, [self.store.train]).tasks
        with self.step.optimizer.averaged():
            summary = validate(self.step.replica, self.store, tasks, self._agree_to_stop)
        if summary is None:
            return None
        (metrics, curves), step = summary, self.progress.step
        if not math.isfinite((loss := total_loss(metrics)) or 0):
            raise diverged(step, f"the validation loss of {self.world.scope()}network")
        stop_on = self.config.training.stop_on
        is_best = record_validation(self.progress, metrics, self._on_schedule(), stop_on)
        if self._reporter and loss is not None:
            self._reporter.validation(metrics, curves, is_best)
        return metrics

    def _callback_stops(self, metrics: dict[str, Any]) -> bool:
        if ask := self.world.ask_launcher:
            with self._untimed(), self.world.heartbeat():
                stop = self.world.is_leader and ask([self.progress.step, metrics])
            self._stopped_by_callback = bool(self.world.all_reduce_max(stop))
        return self._stopped_by_callback

    def _save(self) -> None:
        self._check_finite()
        progress, store, is_leader = self.progress, self.store, self.world.is_leader
        path = self.run.checkpoint_path(progress.step)
        is_new = progress.step > self._first_step  # A resumed run has its first step on disk.
        with self._untimed():
            if is_new:
                encoder = calibrated(self.step, store.encoder, [store.train])
                save_checkpoint(self.step, path, encoder, progress, store.fingerprint)
            with self.world.heartbeat():
                if is_leader and is_new:
                    self.run.prune(self.config.checkpoint.keep)
                elif is_leader:
                    Checkpoint(path).amend(progress)
        self._saved_at = time.monotonic()

    @contextmanager
    def _untimed(self) -> Iterator[None]:
        start = time.perf_counter()
        yield
        if self._reporter:
            self._reporter.pause(time.perf_counter() - start)
