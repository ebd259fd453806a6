"""The outer loop of training, which owns epochs, hooks and saves."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
from collections.abc import Container, Iterator
from typing import Any

import keras

from tfrobust.core.liveness import watch
from tfrobust.core.training import hooks as batch_hooks
from tfrobust.core.training import keras_private
from tfrobust.core.training.batches import Batch
from tfrobust.core.training.checkpoint import callback_state
from tfrobust.core.training.checkpoint.checkpointer import Checkpointer
from tfrobust.core.training.checkpoint.state import RunState
from tfrobust.core.training.divergence import Divergence
from tfrobust.core.training.history import EpochCounts, RobustHistory
from tfrobust.core.training.progress import Progress
from tfrobust.core.training.read_ahead import ReadAhead
from tfrobust.core.training.signals import Interrupted, Signals
from tfrobust.core.training.step.logs import final_logs, warn_of_metrics
from tfrobust.core.training.step.snapshot import Snapshot
from tfrobust.core.training.step.step_counter import StepInput
from tfrobust.core.training.variables import distinct, learned_variables
from tfrobust.faults import TooManyFaults, commonest_cause, counted, say

_NO_BATCH = (
    "The data gave no batch. If it is a generator that ends, make it loop and pass steps_per_epoch."
)


@dataclasses.dataclass(kw_only=True)
class TrainingLoop:
    """Calls the hooks that `Model.fit` calls, around the executions of a trainer."""

    run: RunState
    hooks: keras.callbacks.CallbackList
    history: RobustHistory
    checkpointer: Checkpointer | None
    signals: Signals
    epochs: int
    validation_freq: int | Container[int]

    def train(self, initial_epoch: int) -> None:
        """Trains from `initial_epoch`, or from the last checkpoint."""
        run, model = self.run, self.run.model
        model.stop_training = False
        self.hooks.on_train_begin()
        run.batches.passes = first = keras_private.take_initial_epoch(model) or initial_epoch
        run.progress = Progress(epoch=first, first_epoch=first)
        if self.checkpointer is not None:
            self.checkpointer.resume(run)
        self.signals.hold_back()
        progress, self._divergence = run.progress, Divergence(run, self.checkpointer)
        self._ends: collections.deque[int] = collections.deque()
        self._hears_of_ends = any(
            batch_hooks.overrides(each, batch_hooks.END) for each in run.callbacks
        )
        self.history.counts = progress.counts
        goals = [self.epochs, callback_state.goals_of(run.callbacks)]
        if progress.stopped_for != goals:
            progress.stopped_for = None
        while progress.epoch < self.epochs and progress.stopped_for is None:
            self._begin_epoch()
            self._train_epoch()
            self._end_epoch(self._epoch_logs())
            stop, _ = self._orders()
            progress.stopped_for = goals if stop else None
            self._save()
        if self.epochs > 0 and isinstance(model.optimizer, keras.optimizers.Optimizer):
            with model.distribute_strategy.scope():
                model.optimizer.finalize_variable_values(model.trainable_weights)
        self.history.faults = run.accountant.faults
        with watch.may_be_slow():
            self.hooks.on_train_end(progress.ended_epochs[-1][1] if progress.ended_epochs else None)

    def _begin_epoch(self) -> None:
        run, progress = self.run, self.run.progress
        run.accountant.epoch = progress.epoch
        run.model.reset_metrics()
        with watch.may_be_slow():
            self.hooks.on_epoch_begin(progress.epoch)
        if not progress.is_within_epoch:
            progress.logs = {}
            progress.counts.append(EpochCounts(progress.epoch))
            run.batches.begin_epoch()
        elif self.checkpointer is not None:
            # The checkpoint already holds what this hook did, such as lowering a learning rate.
            self.checkpointer.restore_state(run)
        if self.checkpointer is not None:
            self.checkpointer.forget()
        run.trainer.step_counter.counts, run.trainer.step_counter.logs = (
            progress.counts[-1],
            progress.logs,
        )
        run.mark = run.batches.mark()

    def _train_epoch(self) -> None:
        run, progress, trainer = self.run, self.run.progress, self.run.trainer
        replicas, rewinds = trainer.train_step.replicas, run.rate.value
        with ReadAhead(
            run.batches,
            lambda: self.signals.received,
            group=run.model.steps_per_execution,
            depth=1 + replicas.is_accelerated,
            send=replicas.send_ahead if replicas.is_accelerated or replicas.count > 1 else None,
        ) as reader:
            while works := self._fetch(reader):
                self._execute(works)
                stop, is_due = self._orders()
                if stop:
                    break
                if self.signals.heeded or (is_due and not trainer.recovery.is_holding):
                    self._save()
        with self._minding_divergence():
            self._settle()
            trainer.recovery.end_epoch()
        is_lost = not progress.counts[-1].steps
        if trainer.step_counter.model_failures and (is_lost or self._ends_broken()):
            self._divergence.handle()
        if is_lost and run.rate.value == rewinds:
            cause = commonest_cause(run.accountant.faults) or _NO_BATCH
            run.accountant.stop(f"epoch {progress.epoch + 1} had no good step", cause)

    def _fetch(self, reader: ReadAhead) -> list[StepInput]:
        """Returns the steps of the next execution, for which some worker has samples."""
        run, fetched = self.run, reader.next()
        error = fetched.error if fetched else None
        if error is not None and not isinstance(error, TooManyFaults):
            raise error
        batches = fetched.batches if fetched else []
        sizes = [batch.size for batch in batches] + [0] * (
            run.model.steps_per_execution - len(batches)
        )
        own = 0 if fetched else self.signals.received, fetched.dropped if fetched else 0, *sizes
        signals, dropped, *samples = zip(*run.cluster.gather(*own), strict=True)
        self.signals.heed(max(signals))
        if self.signals.heeded:  # An input is stuck.
            self._save()
        try:
            run.cluster.share_faults(run.accountant, error)
        except TooManyFaults as stop:
            # A first save would bind the user to settings that may be what has to change.
            is_outage = any(fault.code == "outage" for fault in stop.faults)
            if self.checkpointer is not None and (is_outage or self.checkpointer.has_saved):
                self._save()
            raise
        assert fetched is not None
        batches += [Batch((), range(0))] * (len(sizes) - len(batches))
        steps = [
            (batch, sum(each)) for batch, each in zip(batches, samples, strict=True) if any(each)
        ]
        if steps and self._divergence.is_due:
            with self._minding_divergence():
                self._settle()
            run.trainer.train_step.build(steps[0][0])
            self._divergence.take_state()
        run.mark = fetched.mark
        run.progress.counts[-1].dropped_samples += sum(dropped)
        return [
            StepInput(b, n, b.size, total) for n, (b, total) in enumerate(steps, run.progress.step)
        ]

    def _execute(self, works: list[StepInput]) -> None:
        run, progress = self.run, self.run.progress
        self.hooks.on_train_batch_begin(progress.step)
        run.rate.enforce()
        self._ends.append(progress.step + run.model.steps_per_execution - 1)
        progress.step += len(works)
        progress.total_steps += len(works)
        with self._minding_divergence():
            run.trainer.train(works)
        watch.beat(progress.total_steps)
        self._end_executions()

    def _settle(self) -> None:
        self.run.trainer.settle()
        self._end_executions()

    def _end_executions(self) -> None:
        """After a skipped step the logs are still those of the last good one, if there is one."""
        unsettled, step_counter = self.run.trainer.first_unsettled, self.run.trainer.step_counter
        while self._ends and (unsettled is None or self._ends[0] < unsettled):
            step = self._ends.popleft()
            if step_counter.counts.steps and self._hears_of_ends:
                self.hooks.on_train_batch_end(step, step_counter.logs)

    @contextlib.contextmanager
    def _minding_divergence(self) -> Iterator[None]:
        """Where the model is at fault, the limit on steps says that the run has diverged."""
        try:
            yield
        except TooManyFaults:
            if not self.run.trainer.step_counter.model_failures:
                raise
            self._divergence.handle()
        if self._divergence.is_evident:
            self._divergence.handle()

    def _ends_broken(self) -> bool:
        is_last = self.run.progress.epoch + 1 == self.epochs
        return is_last and len(self.run.trainer.step_counter.model_failures) > 2

    def _epoch_logs(self) -> dict[str, Any]:
        run, evaluator, counts = self.run, self.run.evaluator, self.run.progress.counts[-1]
        logs = final_logs(run.model, run.trainer.step_counter.logs)
        if run.cluster.is_chief:
            warn_of_metrics(logs, run.accountant, "step")
        if evaluator is None or not self._validates(run.progress.epoch + 1):
            return logs
        run.validation_mark = evaluator.batches.mark()
        changing = distinct(run.trainer.train_step.variables, without=learned_variables(run.model))
        before = Snapshot.taken(changing) if self.checkpointer else None
        self.hooks.on_test_begin()
        collections.deque(evaluator.run(self.hooks, lambda: self.signals.received), maxlen=0)
        with watch.may_be_slow():
            self._orders()
        if self.signals.heeded:
            if before is not None:  # A restart will run validation from its beginning.
                before.restore()
            self._save()
        run.validation_mark = None
        scores = evaluator.finish()
        self.hooks.on_test_end(scores)
        counts.validation_samples, counts.validation_dropped = evaluator.samples, evaluator.dropped
        return {**logs, **{f"val_{name}": value for name, value in scores.items()}}

    def _validates(self, epoch: int) -> bool:
        frequency = self.validation_freq
        return epoch % frequency == 0 if isinstance(frequency, int) else epoch in frequency

    def _end_epoch(self, logs: dict[str, Any]) -> None:
        run, progress = self.run, self.run.progress
        run.batches.end_epoch()
        self.history.faults = run.accountant.faults
        with watch.may_be_slow(), callback_state.never_best(run.callbacks, logs):
            self.hooks.on_epoch_end(progress.epoch, logs)
        lost = progress.counts[-1].losses()
        if lost and run.cluster.is_chief and run.accountant.log.echo:
            say(f"epoch {progress.epoch + 1} left out {lost}{run.accountant.note_on_counts}")
        progress.ended_epochs.append((progress.epoch, self.history.last_logs))
        progress.epoch, progress.step = progress.epoch + 1, 0

    def _orders(self) -> tuple[bool, bool]:
        """Returns whether the chief has been told to stop, and whether it is time to save."""
        run, signals = self.run, self.signals
        is_due = bool(self.checkpointer and self.checkpointer.is_due(run.progress.total_steps))
        own = run.model.stop_training, is_due, signals.wants_save, signals.received
        stops, dues, wishes, numbers = zip(*run.cluster.gather(*own), strict=True)
        signals.heed(max(numbers))
        return bool(stops[0]), bool(dues[0] or any(wishes))

    def _save(self) -> None:
        """Saves, and leaves the loop if a signal has been heeded."""
        run, signals = self.run, self.signals
        with self._minding_divergence():
            self._settle()
            run.trainer.recovery.flush()
        if self.checkpointer is not None:
            was_asked, signals.wants_save = signals.wants_save, False
            self.checkpointer.save(run, run.capture(), healthy=self._divergence.refuge)
            if run.cluster.is_chief and (signals.heeded or was_asked):
                steps = counted(run.progress.total_steps, "step")
                stopped = f"interrupted after {steps}, and saved. Run it again to go on."
                say(stopped if signals.heeded else f"saved after {steps}, as SIGUSR1 asked")
        if signals.heeded:
            raise Interrupted
