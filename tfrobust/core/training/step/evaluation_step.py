"""What an evaluation does with one batch."""

from __future__ import annotations

import abc
import dataclasses
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from tfrobust.core.training.adapters.adapter import Adapter
from tfrobust.core.training.batches import Batch, has_rows
from tfrobust.core.training.distribute.replicas import Replicas
from tfrobust.core.training.step.definition import StepDefinition
from tfrobust.core.training.step.diagnosis import are_broken, holds_non_finite, made_finite
from tfrobust.core.training.step.failure import StepFailed
from tfrobust.core.training.step.guarded import GuardedStep, kept_with
from tfrobust.core.training.step.logs import final_logs, warn_of_metrics
from tfrobust.core.training.step.measures import FINITE, is_float, total_of
from tfrobust.core.training.step.stateful_rows import in_place, is_stateful
from tfrobust.core.training.step.step_counter import StepInput

BROKEN_OUTPUTS = "the model gave NaN or infinite outputs for finite inputs"
_BROKEN_LOSS = "the loss of the model's outputs is NaN or infinite, though the samples are sound"


class EvaluationStep(abc.ABC):
    """Scores or predicts the batches that an `Evaluator` hands it.

    Attributes:
        predicts: Whether the caller wants the outputs of each sample.
        logs: The scores so far.
        model: The model whose compiled loss judges the labels, if that is how they are scored.
    """

    predicts = False
    logs: dict[str, Any]
    model: Any = None

    @abc.abstractmethod
    def begin(self, *, is_counted: bool) -> None:
        """Starts a pass. One that only repeats another worker's is not counted in the scores."""

    @abc.abstractmethod
    def __call__(self, batch: Batch) -> Any:
        """Adds `batch` to the scores and returns its outputs, or raises `StepFailed`."""

    @abc.abstractmethod
    def result(self) -> dict[str, Any]:
        """Returns the scores of the pass."""

    def pieces(self, batch: Batch) -> list[Batch]:
        """Returns `batch` in parts that can be run."""
        return [batch]

    def failing_rows(self, batch: Batch, failure: StepFailed) -> dict[int, StepFailed]:
        """Returns the rows that fail on their own, of a `batch` that has ended in `failure`."""
        return {0: failure} if batch.size == 1 else {}

    def force(self, work: StepInput) -> Any:
        """Runs sound samples as a call does, however badly the model does on them, if it can."""
        return self(work.batch)


class KerasEvaluationStep(EvaluationStep):
    """Runs a model's `test_step` if it `scores`, and its `predict_step` if it `predicts`."""

    def __init__(
        self, replicas: Replicas, adapter: Adapter, *, scores: bool, predicts: bool
    ) -> None:
        self.predicts = predicts
        self._scores = scores
        self._replicas, self.model = replicas, replicas.model
        self._adapter = adapter
        self._keras_function: Any = self

    def begin(self, *, is_counted: bool) -> None:
        self.logs, self._is_counted = {}, is_counted
        if self._scores:
            self.model.make_test_function()
            self.model.reset_metrics()
        if self.model.test_function is not self._keras_function:  # It was compiled again.
            self._keras_function = self.model.test_function
            self._build()

    def __call__(self, batch: Batch) -> Any:
        return self._run(batch)

    def force(self, work: StepInput) -> Any:
        with in_place(self.model, work.batch, work.places, work.slots) as batch:
            outputs = self._run(batch, lenient=True)
        if batch is work.batch or outputs is None:
            return outputs
        return Batch(outputs, batch.keys).take(work.places or ()).data

    def failing_rows(self, batch: Batch, failure: StepFailed) -> dict[int, StepFailed]:
        size = batch.size if self._is_stateful else 1
        verdicts = (self._verdict(batch.take([row]).filled(size)) for row in range(batch.size))
        return {row: verdict for row, verdict in enumerate(verdicts) if verdict}

    def result(self) -> dict[str, Any]:
        logs = final_logs(self.model, self.logs) if self._scores else {}
        warn_of_metrics(logs, self._adapter.account.accountant, "validation")
        return logs

    def pieces(self, batch: Batch) -> list[Batch]:
        return self._replicas.pieces(batch)

    def _build(self) -> None:
        model, replicas, spec = self.model, self._replicas, self._adapter.spec
        self._is_stateful = is_stateful(model)
        test = StepDefinition(function=model.test_step)
        self._test = kept_with(model.test_function, spec, lambda: GuardedStep(replicas, test, spec))
        self._predict = GuardedStep(
            replicas, StepDefinition(function=model.predict_step, gives_logs=False), spec
        )
        self._neutral = GuardedStep(replicas, StepDefinition(function=self._neutral_step), spec)

    def _run(self, batch: Batch, *, commit: bool = True, lenient: bool = False) -> Any:
        outputs = None
        if self.predicts:  # A state must advance only once for each batch.
            advances = commit and not (self._scores and self._is_stateful)
            outputs = self._outputs(batch, commit=advances, lenient=lenient)
        if self._scores:
            shards = self._replicas.split(batch, share=self._is_counted)
            logs = self._test(shards, commit=commit, lenient=lenient).outputs
            self.logs = logs if commit else self.logs
        return outputs

    def _outputs(self, batch: Batch, *, commit: bool = False, lenient: bool = False) -> Any:
        shards = self._replicas.split(batch)
        if commit and self._is_stateful and not lenient:
            self._outputs(batch)  # Broken outputs show too late for the state to be put back.
        results, sizes = self._predict(shards, commit=commit, lenient=lenient).outputs, shards.sizes
        real = [result for result, size in zip(results, sizes, strict=True) if size]

        def join(*leaves: Any) -> Any:
            is_batched = len(leaves) > 1 and has_rows(leaves[0], sizes[0])
            return tf.concat(leaves, 0) if is_batched else leaves[0]

        outputs = tf.nest.map_structure(join, *real)
        if not lenient and are_broken(outputs):
            raise StepFailed("non_finite", BROKEN_OUTPUTS)
        return outputs

    def _verdict(self, sample: Batch) -> StepFailed | None:
        """Returns how a sample fails. The model is blamed, unless a control shows otherwise."""
        failure = _failure_of(lambda: self._run(sample, commit=False))
        if failure is None or failure.code != "non_finite":
            return failure
        has_nan = holds_non_finite(sample.data)
        mended = dataclasses.replace(sample, data=made_finite(sample.data), shards=None)
        has_own_step = self._scores and type(self.model).test_step is not keras.Model.test_step
        if (self.predicts or not has_own_step) and _failure_of(lambda: self._outputs(sample)):
            if has_nan and not _failure_of(lambda: self._outputs(mended)):
                return StepFailed("non_finite", "the inputs hold NaN or infinity")
            is_broken = are_broken(self._outputs(sample, lenient=True))
            return (
                StepFailed("non_finite", BROKEN_OUTPUTS, blames_model=True) if is_broken else None
            )
        if has_own_step:
            is_invalid = has_nan and not _failure_of(lambda: self._run(mended, commit=False))
        else:
            shards = self._replicas.split(sample)
            is_invalid = bool(_failure_of(lambda: self._neutral(shards, commit=False)))
        return StepFailed(
            "non_finite",
            failure.message if is_invalid else _BROKEN_LOSS,
            blames_model=not is_invalid,
        )

    def _neutral_step(self, data: Any) -> dict[str, Any]:
        """Scores outputs of one half. If even these have no finite loss, the target is invalid."""
        x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(data)
        halves = tf.nest.map_structure(
            lambda each: tf.ones_like(each) / 2 if is_float(each) else each, self.model(x)
        )
        loss = self.model.compute_loss(x, y, halves, sample_weight)
        penalty = sum(map(total_of, self.model.losses))  # It is the model's, and hides the rest.
        return {"loss": tf.where(abs(penalty) <= FINITE, loss, tf.zeros_like(loss))}


def _failure_of(trial: Callable[[], object]) -> StepFailed | None:
    try:
        trial()
    except StepFailed as failure:
        return failure
    return None


def broken_outputs(inputs: Any) -> StepFailed:
    """Returns the failure of a model whose outputs for `inputs` are not finite."""
    if holds_non_finite(inputs):
        return StepFailed("non_finite", "the inputs hold NaN or infinity")
    return StepFailed("non_finite", BROKEN_OUTPUTS, blames_model=True)
