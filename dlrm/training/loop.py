"""The training loop, and what happens between its steps."""

import math
import signal
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from dlrm.batch import Batch
from dlrm.checkpoint import Checkpoint, Progress, RunFolder
from dlrm.config import Config
from dlrm.data import Store, UnseenRows
from dlrm.errors import StoppedError
from dlrm.metrics import MetricAccumulator, Metrics
from dlrm.optim import rate_factor
from dlrm.parallel.prefetch import prefetch
from dlrm.parallel.signals import on_stop_signals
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

_SAVE = 1
"""A rank's vote for a checkpoint. A signal's number, which is higher, is a vote to stop as well."""
_MIN_VALIDATION_BATCH = 2048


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
        self._score = step.replica.replayed(step.replica.score)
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
                self._after_step()
            while not self._is_finished():
                for batch in self._batches(progress.epoch, progress.rows):
                    self.step(batch, progress.step)
                    self._advance(len(batch))
                    if progress.step == self._first_step + PROFILED_STEPS:
                        profiler.close()
                    self._after_step()
                    if self._is_finished():
                        break

    def _batches(self, epoch: int, start: int) -> Iterator[Batch]:
        key = self.config.seed, epoch
        shuffle, edit = key if self.config.training.shuffle else None, self._unseen.editor(*key)
        batches = self.store.train.batches(self.batch_size, start, shuffle, edit)
        return prefetch(batches, self.world.device)

    def _advance(self, samples: int) -> None:
        progress = self.progress
        progress.step += 1
        progress.rows += samples
        self._unlogged_samples += samples
        if progress.rows == len(self.store.train):
            progress.epoch, progress.rows = progress.epoch + 1, 0

    def _after_step(self) -> None:
        step, every_steps = self.progress.step, self.config.checkpoint.every_steps
        saving = self._vote() or bool(every_steps and step % every_steps == 0)
        validating = self._validation_is_due()
        if validating or step % self.config.training.log_every_steps == 0:
            self._log()
        metrics = None
        if validating:
            with self._untimed(), self.step.optimizer.averaged():
                metrics = self._validate()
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

    def _vote(self) -> bool:
        """Whether any rank wants a checkpoint. Their clocks differ, but all must act alike."""
        overdue = time.monotonic() - self._saved_at > 60 * self.config.checkpoint.every_minutes
        vote = self.world.all_reduce_max(self._signal or _SAVE * overdue)
        if vote > _SAVE:
            self._stop_signal = vote
        return bool(vote)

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
            batch = next(self._batches(epoch, batches * self.batch_size))
            raise diverged(number + 1, first_non_finite(self.step, batch, number))

    def _log(self) -> None:
        self._check_finite()
        steps, optimizer = self.progress.step - self._logged_step, self.config.optimizer
        if self._reporter and steps:
            lr = optimizer.rates[0] * rate_factor(optimizer, self.progress.step - 1)
            self._reporter.training(float(self.step.loss_sum) / steps, self._unlogged_samples, lr)
        self.step.loss_sum.zero_()
        self._logged_step, self._unlogged_samples = self.progress.step, 0

    def _validate(self) -> Metrics | None:
        """The metrics, unless a signal puts the validation off until the run resumes."""
        accumulator, offset = MetricAccumulator(), self.store.encoder.logit_offset
        batches = self.store.valid.batches(max(self.batch_size, _MIN_VALIDATION_BATCH))
        for batch in prefetch(batches, self.world.device):
            self._vote()
            if self._stop_signal:
                return None
            accumulator.add(self._score(batch) + offset, batch[self.world.local_slice(len(batch))])
        accumulator = MetricAccumulator.combined(self.world.all_gather(accumulator))
        metrics, step = accumulator.metrics(), self.progress.step
        if not math.isfinite(metrics["log_loss"] or 0):
            raise diverged(step, f"the validation loss of {self.world.scope()}network")
        is_best = record_validation(self.progress, metrics, self._on_schedule())
        if self._reporter and metrics["log_loss"] is not None:
            self._reporter.validation(accumulator, is_best)
        return metrics

    def _callback_stops(self, metrics: Metrics) -> bool:
        if ask := self.world.ask_launcher:
            with self._untimed(), self.world.heartbeat():
                stop = self.world.is_leader and ask([self.progress.step, metrics])
            self._stopped_by_callback = bool(self.world.all_reduce_max(stop))
        return self._stopped_by_callback

    def _save(self) -> None:
        self._check_finite()
        progress, store, is_leader = self.progress, self.store, self.world.is_leader
        path = self.run.checkpoint_path(progress.step)
        with self._untimed(), self.world.heartbeat():
            if progress.step > self._first_step:
                save_checkpoint(self.step, path, store.encoder, progress, store.fingerprint)
                if is_leader:
                    self.run.prune(self.config.checkpoint.keep)
            elif is_leader:  # A resumed run has its first step on disk.
                Checkpoint(path).amend(progress)
        self._saved_at = time.monotonic()

    @contextmanager
    def _untimed(self) -> Iterator[None]:
        start = time.perf_counter()
        yield
        if self._reporter:
            self._reporter.pause(time.perf_counter() - start)
