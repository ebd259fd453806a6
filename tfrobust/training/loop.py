"""The outer loop of training, which owns epochs, hooks and saves."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Container
from typing import Any

import keras

from tfrobust.faults import (
    Accountant,
    Fault,
    TooManyFaults,
    commonest_cause,
    counted,
    files_of,
    say,
)
from tfrobust.liveness import watch
from tfrobust.training import keras_private
from tfrobust.training.batches import Batch
from tfrobust.training.checkpoint import callback_state
from tfrobust.training.checkpoint.checkpointer import Checkpointer, Run
from tfrobust.training.distribute.cluster import Cluster
from tfrobust.training.evaluator import Evaluator
from tfrobust.training.history import EpochCounts, RobustHistory
from tfrobust.training.progress import Progress
from tfrobust.training.signals import Interrupted, Signals
from tfrobust.training.step.failure import StepFailed
from tfrobust.training.step.logs import final_logs
from tfrobust.training.step.train_step import PeerFailed


@dataclasses.dataclass(kw_only=True)
class TrainingLoop:
    """Calls the hooks that `Model.fit` calls, around steps that may be rolled back."""

    run: Run
    hooks: keras.callbacks.CallbackList
    history: RobustHistory
    evaluator: Evaluator | None
    checkpointer: Checkpointer | None
    accountant: Accountant
    cluster: Cluster
    signals: Signals
    epochs: int
    validation_freq: int | Container[int]

    def train(self, initial_epoch: int) -> None:
        """Trains from `initial_epoch`, or from the last checkpoint."""
        model = self.run.model
        model.stop_training = False
        self.hooks.on_train_begin()
        self._progress = progress = self._starting_point(initial_epoch)
        self.history.counts = progress.counts
        goals = [self.epochs, callback_state.goals_of(self.run.callbacks)]
        if progress.stopped_for != goals:
            progress.stopped_for = None
        while progress.epoch < self.epochs and progress.stopped_for is None:
            self._begin_epoch()
            self._train_epoch()
            logs = self._epoch_logs()
            self._end_epoch(logs)
            stop, _ = self._orders()
            progress.stopped_for = goals if stop else None
            self._save()
        if self.epochs > 0 and isinstance(model.optimizer, keras.optimizers.Optimizer):
            with model.distribute_strategy.scope():
                model.optimizer.finalize_variable_values(model.trainable_weights)
        self.history.faults = self.accountant.faults
        with watch.patient():
            self.hooks.on_train_end(progress.ended_epochs[-1][1] if progress.ended_epochs else None)

    def _starting_point(self, initial_epoch: int) -> Progress:
        first = keras_private.take_initial_epoch(self.run.model) or initial_epoch
        self.run.batches.passes = first
        resumed = self.checkpointer and self.checkpointer.resume(self.run)
        return resumed or Progress(epoch=first, first_epoch=first)

    def _begin_epoch(self) -> None:
        progress = self._progress
        self.accountant.epoch = progress.epoch
        self.run.model.reset_metrics()
        with watch.patient():
            self.hooks.on_epoch_begin(progress.epoch)
        if progress.step == 0:
            progress.logs = {}
            progress.counts.append(EpochCounts(progress.epoch))
            self.run.batches.begin_epoch()
        elif self.checkpointer is not None:
            # The checkpoint already holds what this hook did, such as lowering a learning rate.
            self.checkpointer.restore_state(self.run)
        if self.checkpointer is not None:
            self.checkpointer.forget()
        self._dropped_before = self.run.batches.adapter.account.dropped

    def _train_epoch(self) -> None:
        progress, group = self._progress, self.run.model.steps_per_execution
        while True:
            batch, cluster_size = self._fetch()
            if not cluster_size:
                break
            if progress.step % group == 0:
                self.hooks.on_train_batch_begin(progress.step)
            self._step(batch, cluster_size)
            progress.step += 1
            progress.total_steps += 1
            watch.beat(progress.total_steps)
            if progress.step % group == 0:
                self._end_batch(progress.step - 1)
                stop, is_due = self._orders()
                if stop:
                    break
                if is_due or self.signals.heeded:
                    self._save()
        if progress.step % group:
            self._end_batch(progress.step - progress.step % group + group - 1)
        if not progress.counts[-1].steps:
            cause = commonest_cause(self.accountant.faults) or (
                "The data gave no batch. If it is a generator that ends, make it loop and pass "
                "steps_per_epoch."
            )
            self.accountant.stop(f"epoch {progress.epoch + 1} had no good step", cause)

    def _fetch(self) -> tuple[Batch | None, int]:
        """Returns this worker's batch, and the number of samples on all workers."""
        batch = stop = None
        try:
            batch = self.run.batches.next()
        except TooManyFaults as error:
            stop = error
        self.cluster.share_faults(self.accountant, stop)
        dropped = self.run.batches.adapter.account.dropped
        gathered = self.cluster.gather(batch.size if batch else 0, dropped - self._dropped_before)
        self._dropped_before = dropped
        self._progress.counts[-1].dropped_samples += sum(row[1] for row in gathered)
        return batch, sum(row[0] for row in gathered)

    def _step(self, batch: Batch | None, cluster_size: int) -> None:
        progress, counts = self._progress, self._progress.counts[-1]
        try:
            progress.logs = self.run.train_step(batch, cluster_size)
        except StepFailed as failure:
            counts.skipped_steps += 1
            counts.dropped_samples += cluster_size
            paths = files_of(batch.samples) if batch else ()
            path = paths[0] if paths and cluster_size == 1 else None
            fault = Fault(
                code=failure.code,
                stage="step",
                path=path,
                related=paths[1:] if path else paths,
                message=failure.message,
                step=progress.step,
            )
            if not isinstance(failure, PeerFailed):
                self.accountant.record(fault)
            try:
                self.accountant.step_failed(fault)
            except TooManyFaults as stop:
                self.cluster.share_faults(self.accountant, stop)
        else:
            counts.steps += 1
            counts.samples += cluster_size
            self.accountant.step_passed()
            self.run.batches.adapter.account.clear(lambda: batch.samples if batch else ())

    def _end_batch(self, step: int) -> None:
        # After a skipped step the logs are still those of the last good one, if there is one.
        if self._progress.counts[-1].steps:
            self.hooks.on_train_batch_end(step, self._progress.logs)

    def _epoch_logs(self) -> dict[str, Any]:
        progress, evaluator = self._progress, self.evaluator
        logs = final_logs(self.run.model, progress.logs)
        if evaluator is None or not self._validates(progress.epoch + 1):
            return logs
        step, position = self.run.train_step.step, evaluator.batches.position()
        step.save()
        self.hooks.on_test_begin()
        batches = evaluator.run(self.hooks, lambda: bool(self.signals.received))
        collections.deque(batches, maxlen=0)
        with watch.patient():
            self._orders()
        if self.signals.heeded:
            # Validation has reset the metrics, and a restart will run it from its beginning.
            step.roll_back()
            evaluator.batches.rewind(position)
            self._save()
        scores = evaluator.finish()
        self.hooks.on_test_end(scores)
        progress.counts[-1].validation_samples = evaluator.samples
        progress.counts[-1].validation_dropped = evaluator.dropped
        return {**logs, **{f"val_{name}": value for name, value in scores.items()}}

    def _validates(self, epoch: int) -> bool:
        frequency = self.validation_freq
        return epoch % frequency == 0 if isinstance(frequency, int) else epoch in frequency

    def _end_epoch(self, logs: dict[str, Any]) -> None:
        progress = self._progress
        self.run.batches.end_epoch()
        self.history.faults = self.accountant.faults
        with watch.patient(), callback_state.never_best(self.run.callbacks, logs):
            self.hooks.on_epoch_end(progress.epoch, logs)
        if (
            self.cluster.is_chief
            and self.accountant.log.echo
            and (lost := progress.counts[-1].losses())
        ):
            say(f"epoch {progress.epoch + 1} left out {lost}")
        progress.ended_epochs.append((progress.epoch, self.history.last_logs))
        progress.epoch, progress.step = progress.epoch + 1, 0

    def _orders(self) -> tuple[bool, bool]:
        """Returns whether the chief has been told to stop, and whether it is time to save."""
        is_due = bool(self.checkpointer and self.checkpointer.is_due(self._progress.total_steps))
        gathered = self.cluster.gather(self.run.model.stop_training, is_due, self.signals.received)
        self.signals.heed(max(row[2] for row in gathered))
        return bool(gathered[0][0]), bool(gathered[0][1])

    def _save(self) -> None:
        """Saves, and leaves the loop if a signal has been heeded."""
        if self.checkpointer is not None:
            self.checkpointer.save(self.run, self._progress)
        if self.signals.heeded:
            if self.checkpointer is not None and self.cluster.is_chief:
                steps = counted(self._progress.total_steps, "step")
                say(f"interrupted after {steps}, and saved. Run it again to go on.")
            raise Interrupted
