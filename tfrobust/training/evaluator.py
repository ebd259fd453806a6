"""A guarded pass that scores or predicts. A batch that fails is tried one sample at a time."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf

from tfrobust.faults import (
    Accountant,
    Fault,
    SampleId,
    TooManyFaults,
    commonest_cause,
    counted,
    files_of,
)
from tfrobust.liveness import watch
from tfrobust.training.adapters.epoch_iterator import EpochIterator
from tfrobust.training.batches import Batch, has_rows
from tfrobust.training.distribute.replicas import Replicas
from tfrobust.training.step.finite import are_broken, holds_non_finite
from tfrobust.training.step.guarded import Step
from tfrobust.training.step.logs import final_logs, merge_logs
from tfrobust.training.step.programs import StepFailed

_BAD_OUTPUTS = "the model gave NaN or infinite outputs for finite inputs"
_MOST_FILES_NAMED = 100


class Evaluator:
    """Runs `test_step`, `predict_step` or both over a feed.

    A sample with bad data is dropped. One on which the model itself gives NaN is not: leaving
    it out would flatter the model, so the scores become NaN.

    Args:
        model: The model.
        replicas: Its replicas.
        feed: The batches.
        accountant: Where faults go.
        scores: Whether the compiled loss and metrics are computed.
        predicts: Whether the outputs are wanted.

    Attributes:
        samples: How many samples the last pass used.
        dropped: How many it left out.
    """

    def __init__(
        self,
        model: keras.Model,
        replicas: Replicas,
        feed: EpochIterator,
        accountant: Accountant,
        *,
        scores: bool,
        predicts: bool,
    ) -> None:
        self.feed = feed
        self.samples = self.dropped = 0
        self._model = model
        self._replicas = replicas
        self._accountant = accountant
        self._scores, self._predicts = scores, predicts
        self._logs: dict[str, Any] = {}
        self._spoilers: list[SampleId] = []
        self._stop: TooManyFaults | None = None
        self._build()

    def run(
        self, callbacks: keras.callbacks.CallbackList, interrupted: Callable[[], bool]
    ) -> Iterator[tuple[Batch, Any]]:
        """Yields the samples that survive, in batches, with their outputs. Call `finish` next."""
        model, feed = self._model, self.feed
        if self._scores:
            if model.test_function is not self._keras_function:
                self._build()
            model.reset_metrics()
        self.samples, self.dropped, self._logs, self._spoilers = (
            0,
            -feed.adapter.account.dropped,
            {},
            [],
        )
        feed.begin_epoch()
        model.stop_evaluating = False
        group = model.steps_per_execution if model.compiled else 1
        number = 0
        try:
            while not interrupted() and (batch := feed.next()) is not None:
                if number % group == 0:
                    callbacks.on_test_batch_begin(number)
                for piece in self._replicas.pieces(batch) if batch.size else ():
                    yield from self._survivors(piece, number)
                watch.beat()
                number += 1
                if number % group == 0 and self.samples:
                    callbacks.on_test_batch_end(number - 1, self._logs)
                    if model.stop_evaluating:
                        break
        except TooManyFaults as stop:
            self._stop = stop
        if number % group and self.samples:
            callbacks.on_test_batch_end(number - number % group + group - 1, self._logs)
        feed.end_epoch()
        self.dropped += feed.adapter.account.dropped

    def finish(self, *, was_cut_short: bool = False) -> dict[str, Any]:
        """Joins the workers' counts and faults, and returns the compiled metrics."""
        cluster = self._replicas.cluster
        if self._spoilers and not self._predicts:
            self._record_spoilers()
        counts = self.samples, self.dropped, len(self._spoilers)
        with watch.patient():
            cluster.share_faults(self._accountant, self._stop)
            gathered = cluster.gather(*(counts if self._counts_here else (0, 0, 0)))
        self.samples, self.dropped, spoiled = (sum(each) for each in zip(*gathered, strict=True))
        if not (self.samples or spoiled or was_cut_short):
            cause = commonest_cause(self._accountant.faults) or "Check that the data is not empty."
            self._accountant.stop("no sample could be evaluated", cause)
        if not self._scores:
            return {}
        logs = final_logs(self._model, self._logs)
        return {name: value * math.nan for name, value in logs.items()} if spoiled else logs

    @property
    def _counts_here(self) -> bool:
        """False on a worker that goes over the same samples as the chief, for their outputs."""
        return self._replicas.cluster.is_chief or not (self._predicts and self.feed.is_shared)

    def _build(self) -> None:
        model, replicas, spec = self._model, self._replicas, self.feed.adapter.spec
        if self._scores:
            model.make_test_function()
            self._keras_function = model.test_function

        def test(parts: list[Any], weights: tf.Tensor) -> Any:
            logs = replicas.run(model.test_step, parts, weights, learn=False)
            return merge_logs(model, replicas, logs, weights, across_workers=False)

        def predict(parts: list[Any], weights: tf.Tensor) -> Any:
            return list(replicas.run(model.predict_step, parts, weights, learn=False))

        self._test = Step(model, replicas, test, spec, learns=False)
        self._predict = Step(model, replicas, predict, spec, learns=False)

    def _survivors(self, batch: Batch, number: int) -> Iterator[tuple[Batch, Any]]:
        try:
            outputs = self._attempt(batch)
        except StepFailed as failure:
            if batch.size == 1:
                self._drop(batch, failure, number)
                return
            before = self.samples
            for row in range(batch.size):
                yield from self._survivors(batch.take([row]), number)
            if self.samples - before == batch.size:
                message = f"a batch failed, and its samples passed one by one: {failure.message}"
                self._accountant.record(
                    Fault(
                        code=failure.code, severity="warning", stage="validation", message=message
                    )
                )
        else:
            self.samples += batch.size
            self.feed.adapter.account.clear(lambda: batch.samples)
            yield batch, outputs

    def _attempt(self, batch: Batch) -> Any:
        outputs = self._outputs(batch) if self._predicts else None
        if self._scores:
            parts, sizes = self._replicas.split(batch)
            self._logs = self._test(parts, tf.constant(sizes, tf.float32) * self._counts_here)
        return outputs

    def _outputs(self, batch: Batch) -> Any:
        parts, sizes = self._replicas.split(batch)
        results = self._predict(parts, tf.constant(sizes, tf.float32))
        real = [result for result, size in zip(results, sizes, strict=True) if size]

        def join(*leaves: Any) -> Any:
            is_batched = len(leaves) > 1 and has_rows(leaves[0], sizes[0])
            return tf.concat(leaves, 0) if is_batched else leaves[0]

        outputs = tf.nest.map_structure(join, *real)
        if are_broken(outputs):
            bad_inputs = holds_non_finite(keras.utils.unpack_x_y_sample_weight(batch.data)[0])
            cause = "the inputs hold NaN or infinity" if bad_inputs else _BAD_OUTPUTS
            raise StepFailed("non_finite", cause)
        return outputs

    def _drop(self, sample: Batch, failure: StepFailed, number: int) -> None:
        if self._is_model_at_fault(sample, failure):
            self._spoilers += sample.samples
            if not self._predicts:
                self.dropped += 1
                return
        fault = Fault(code=failure.code, stage="validation", message=failure.message, step=number)
        self.feed.adapter.account.drop(sample.samples[0], fault, sample.start)

    def _is_model_at_fault(self, sample: Batch, failure: StepFailed) -> bool:
        if failure.message == _BAD_OUTPUTS:
            return True
        if failure.code != "non_finite" or holds_non_finite(sample.data):
            return False
        try:
            self._outputs(sample)
        except (StepFailed, NotImplementedError):
            return True
        # Finite outputs give an infinite loss by being far off, and a NaN one by a bad label.
        return failure.message.endswith("inf")

    def _record_spoilers(self) -> None:
        epoch = self._accountant.epoch
        subject = "the scores are NaN" if epoch is None else f"epoch {epoch + 1} cannot be the best"
        count = counted(len(self._spoilers), "sample")
        self._accountant.record(
            Fault(
                code="non_finite",
                stage="validation",
                related=files_of(self._spoilers)[:_MOST_FILES_NAMED],
                message=f"{subject}: on {count}, {_BAD_OUTPUTS}",
            )
        )
