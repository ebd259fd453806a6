"""The one loop that scores or predicts. The samples of a batch that fails are tried one by one."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Generator, Iterator
from typing import Any

import keras

from tfrobust.core.liveness import watch
from tfrobust.core.training.adapters.epoch_iterator import EpochIterator
from tfrobust.core.training.batches import Batch
from tfrobust.core.training.distribute.cluster import Cluster
from tfrobust.core.training.read_ahead import ReadAhead
from tfrobust.core.training.step.bad_labels import with_bad_label
from tfrobust.core.training.step.evaluation_step import BROKEN_OUTPUTS, EvaluationStep
from tfrobust.core.training.step.failure import StepFailed
from tfrobust.core.training.step.step_counter import StepInput
from tfrobust.faults import Fault, SampleId, TooManyFaults, commonest_cause, counted, files_of

_MOST_FILES_NAMED = 100


class Evaluator:
    """Runs `step` on each of `batches`, which the caller has opened.

    A sample that is shown to be invalid is dropped. One on which the model does badly is not,
    since that would flatter the model. If its outputs are not finite, every score becomes NaN.

    Attributes:
        samples: How many samples the last pass used.
        dropped: How many it left out.
    """

    def __init__(self, step: EvaluationStep, batches: EpochIterator, cluster: Cluster) -> None:
        self.batches, self.cluster = batches, cluster
        self.samples = self.dropped = 0
        self._step = step
        self._account = batches.adapter.account
        self._misses: dict[str, list[SampleId]] = {}  # Where the model has failed, by how.
        self._stop: TooManyFaults | None = None

    def run(
        self,
        hooks: keras.callbacks.CallbackList | None = None,
        interrupted: Callable[[], object] | None = None,
    ) -> Iterator[tuple[Batch, Any]]:
        """Yields the samples that survive, in batches, with their outputs. Call `finish` next."""
        self.samples, self.dropped, self._misses = 0, -self._account.dropped, {}
        self._step.begin(is_counted=self._is_counted)
        self.batches.begin_epoch()
        model = hooks and hooks.model
        hooks, group, number = hooks or keras.callbacks.CallbackList(), 1, 0
        if model is not None:
            model.stop_evaluating = False
            group = model.steps_per_execution if model.compiled else 1
        batches = self._read(interrupted)
        try:
            for batch in batches:
                if number % group == 0:
                    hooks.on_test_batch_begin(number)
                for piece in self._step.pieces(batch) if batch.size else ():
                    yield from self._survivors(piece, number)
                watch.beat()
                number += 1
                if number % group == 0 and self.samples:
                    hooks.on_test_batch_end(number - 1, self._step.logs)
                    if model is not None and model.stop_evaluating:
                        break
        except TooManyFaults as stop:
            self._stop = stop
        finally:
            batches.close()
        if number % group and self.samples:
            hooks.on_test_batch_end(number - number % group + group - 1, self._step.logs)
        if not (interrupted and interrupted()):  # Else the input may still be stuck in a read.
            self.batches.end_epoch()
        self.dropped += self._account.dropped
        self._account.warn_of_bias()

    def finish(self, *, may_be_empty: bool = False) -> dict[str, Any]:
        """Joins the workers' counts and faults, and returns the scores."""
        accountant = self._account.accountant
        for cause, samples in self._misses.items():
            self._warn_of_misses(cause, samples)
        counts = self.samples, self.dropped, len(self._misses.get(BROKEN_OUTPUTS, ()))
        with watch.may_be_slow():
            self.cluster.share_faults(accountant, self._stop)
            gathered = self.cluster.gather(*(counts if self._is_counted else (0, 0, 0)))
        self.samples, self.dropped, spoiled = (sum(each) for each in zip(*gathered, strict=True))
        if not (self.samples or spoiled or may_be_empty):
            cause = commonest_cause(accountant.faults) or "Check that the data is not empty."
            accountant.stop("no sample could be evaluated", cause)
        logs = self._step.result()
        return {name: value * math.nan for name, value in logs.items()} if spoiled else logs

    @property
    def _is_counted(self) -> bool:
        """False on a worker that goes over the same samples as the chief, for their outputs."""
        return self.cluster.is_chief or not (self._step.predicts and self.batches.is_shared)

    def _read(self, interrupted: Callable[[], object] | None) -> Generator[Batch, None, None]:
        """Yields the batches of a pass, on a thread if the caller has to be able to leave it."""
        if interrupted is None:
            yield from iter(self.batches.next, None)
            return
        with ReadAhead(self.batches, interrupted) as reader:
            while not interrupted() and (fetched := reader.next()) is not None:
                if fetched.error is not None:
                    raise fetched.error
                if not fetched.batches:
                    return
                yield from fetched.batches

    def _survivors(self, batch: Batch, number: int) -> Iterator[tuple[Batch, Any]]:
        try:
            outputs = self._step(batch)
        except StepFailed as failure:
            if failure.is_of_whole_batch:
                yield from self._one_by_one(batch, failure, number)
            else:
                yield from self._sound_rows(batch, failure, number)
        else:
            yield self._used(batch), outputs

    def _sound_rows(
        self, batch: Batch, failure: StepFailed, number: int
    ) -> Iterator[tuple[Batch, Any]]:
        failures, invalid = self._step.failing_rows(batch, failure), []
        for row, each in failures.items():
            if each.blames_model:
                self._misses.setdefault(each.message, []).append(batch.samples[row])
            else:
                invalid.append(row)
                self._drop(batch.take([row]), each, number)
        rest = StepInput(batch, number, batch.size, batch.size).without(invalid)
        for piece in self._step.pieces(rest.batch) if rest.batch.size else ():
            try:
                outputs = self._step.force(dataclasses.replace(rest, batch=piece))
            except StepFailed as again:
                yield from self._one_by_one(piece, again, number)
            else:
                yield self._used(piece), outputs

    def _one_by_one(
        self, batch: Batch, failure: StepFailed, number: int
    ) -> Iterator[tuple[Batch, Any]]:
        if batch.size == 1:
            self._drop(batch, failure, number)
            return
        before = self.samples
        for row in range(batch.size):
            yield from self._survivors(batch.take([row]), number)
        if self.samples - before == batch.size:
            message = f"a batch failed, and its samples passed one by one: {failure.message}"
            self._account.accountant.record(
                Fault(code=failure.code, severity="warning", stage="validation", message=message)
            )

    def _used(self, batch: Batch) -> Batch:
        self.samples += batch.size
        self._account.clear(lambda: batch.samples)
        return batch

    def _drop(self, sample: Batch, failure: StepFailed, number: int) -> None:
        if failure.blames_model and not self._step.predicts:
            self.dropped += 1
            return
        fault = Fault(code=failure.code, stage="validation", message=failure.message, step=number)
        adapter, model = self.batches.adapter, self._step.model
        fault = with_bad_label(fault, sample.samples[0], adapter, sample.data, model)
        self._account.drop(sample.samples[0], fault, sample.start)

    def _warn_of_misses(self, cause: str, samples: list[SampleId]) -> None:
        epoch = self._account.accountant.epoch
        message = f"on {counted(len(samples), 'sample')}, {cause}"
        if epoch is not None and cause == BROKEN_OUTPUTS:
            message = f"epoch {epoch + 1} cannot be the best: {message}"
        related = files_of(samples)[:_MOST_FILES_NAMED]
        self._account.accountant.record(
            Fault(
                code="non_finite",
                severity="warning",
                stage="validation",
                related=related,
                message=message,
            )
        )
