"""What an evaluation does with one batch."""

from __future__ import annotations

import abc
from typing import Any

import keras
import tensorflow as tf

from tfrobust.core.training.adapters.adapter import Adapter
from tfrobust.core.training.batches import Batch, has_rows
from tfrobust.core.training.distribute.replicas import Replicas
from tfrobust.core.training.step.diagnosis import are_broken, holds_non_finite
from tfrobust.core.training.step.failure import StepFailed
from tfrobust.core.training.step.guarded import GuardedStep
from tfrobust.core.training.step.logs import final_logs
from tfrobust.core.training.step.transaction import StepDefinition


class EvaluationStep(abc.ABC):
    """Scores or predicts the batches that an `Evaluator` hands it.

    Attributes:
        predicts: Whether the caller wants the outputs of each sample.
        logs: The scores so far.
    """

    predicts = False
    logs: dict[str, Any]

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


class KerasEvaluationStep(EvaluationStep):
    """Runs a model's `test_step` if it `scores`, and its `predict_step` if it `predicts`."""

    def __init__(
        self, replicas: Replicas, adapter: Adapter, *, scores: bool, predicts: bool
    ) -> None:
        self.predicts = predicts
        self._scores = scores
        self._replicas, self._model = replicas, replicas.model
        self._adapter = adapter
        self._keras_function: Any = self

    def begin(self, *, is_counted: bool) -> None:
        self.logs, self._is_counted = {}, is_counted
        if self._scores:
            self._model.make_test_function()
            self._model.reset_metrics()
        if self._model.test_function is not self._keras_function:  # It was compiled again.
            self._keras_function = self._model.test_function
            self._build()

    def __call__(self, batch: Batch) -> Any:
        outputs = self._outputs(batch) if self.predicts else None
        if self._scores:
            shards = self._replicas.split(batch, share=self._is_counted)
            try:
                self.logs = self._test(shards).outputs
            except StepFailed as failure:
                failure.blames_model = batch.size == 1 and self._is_model_at_fault(batch, failure)
                raise
        return outputs

    def result(self) -> dict[str, Any]:
        return final_logs(self._model, self.logs) if self._scores else {}

    def pieces(self, batch: Batch) -> list[Batch]:
        return self._replicas.pieces(batch)

    def _build(self) -> None:
        model, replicas, spec = self._model, self._replicas, self._adapter.spec
        self._test = GuardedStep(replicas, StepDefinition(function=model.test_step), spec)
        self._predict = GuardedStep(
            replicas, StepDefinition(function=model.predict_step, gives_logs=False), spec
        )

    def _outputs(self, batch: Batch) -> Any:
        shards = self._replicas.split(batch)
        results, sizes = self._predict(shards).outputs, shards.sizes
        real = [result for result, size in zip(results, sizes, strict=True) if size]

        def join(*leaves: Any) -> Any:
            is_batched = len(leaves) > 1 and has_rows(leaves[0], sizes[0])
            return tf.concat(leaves, 0) if is_batched else leaves[0]

        outputs = tf.nest.map_structure(join, *real)
        if are_broken(outputs):
            raise broken_outputs(keras.utils.unpack_x_y_sample_weight(batch.data)[0])
        return outputs

    def _is_model_at_fault(self, sample: Batch, failure: StepFailed) -> bool:
        if failure.code != "non_finite" or holds_non_finite(sample.data):
            return False
        try:
            self._outputs(sample)
        except (StepFailed, NotImplementedError):
            return True
        # Finite outputs give an infinite loss by being far off, and a NaN one by a bad label.
        return failure.overflowed


def broken_outputs(inputs: Any) -> StepFailed:
    """Returns the failure of a model whose outputs for `inputs` are not finite."""
    if holds_non_finite(inputs):
        return StepFailed("non_finite", "the inputs hold NaN or infinity")
    message = "the model gave NaN or infinite outputs for finite inputs"
    return StepFailed("non_finite", message, blames_model=True)
