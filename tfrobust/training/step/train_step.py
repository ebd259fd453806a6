"""The training step of a whole cluster: it commits on every replica, or on none."""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from tfrobust.faults import UsageError
from tfrobust.training.adapters.adapter import Adapter
from tfrobust.training.batches import Batch
from tfrobust.training.distribute.replicas import Replicas
from tfrobust.training.step.failure import StepFailed
from tfrobust.training.step.guarded import Step
from tfrobust.training.step.logs import merge_logs


class PeerFailed(StepFailed):
    """The step was rolled back for a fault that another worker records."""


class TrainStep:
    """Runs `model.train_step` on a batch.

    A worker that raised inside the gradient collective would hang the others. So in a cluster
    each first rehearses its batch with the optimizers switched off, and all vote on going on.

    Args:
        model: A compiled model.
        replicas: Its replicas.
        source: The input, which gives the spec of a batch.
        weigh: Adds sample weights to a batch.
    """

    def __init__(
        self, model: keras.Model, replicas: Replicas, source: Adapter, weigh: Callable[[Any], Any]
    ) -> None:
        self._model = model
        self._replicas = replicas
        self._adapter = source
        self._weigh = weigh
        self._filler: Batch | None = None
        self._alone = tf.ones([1])
        self._build()

    @property
    def step(self) -> Step:
        """The step, traced anew if a callback has compiled the model again."""
        if self._model.train_function is not self._keras_function:
            self._build()
        return self._step

    def prepare(self, traced_shapes: list[Any]) -> None:
        """Creates every variable that an earlier process had, and changes none."""
        self.step.programs.retrace(traced_shapes)
        if self._model.run_eagerly and (example := self._adapter.example()) is not None:
            parts, _ = self._replicas.split(example)
            try:
                self.step(parts, tf.ones([len(parts)]))
            except StepFailed:
                return
            self.step.roll_back()

    def __call__(self, batch: Batch | None, cluster_size: int) -> dict[str, Any]:
        """Returns the logs of a step, or raises `StepFailed`.

        Args:
            batch: This worker's samples, or `None` if only other workers have some.
            cluster_size: The number of samples on all workers.
        """
        replicas = self._replicas
        if replicas.total == 1:
            assert batch is not None
            return self.step([batch.data], self._alone)
        if replicas.cluster.size > 1:
            return self._step_together(batch, cluster_size)
        assert batch is not None
        first, *rest = replicas.pieces(batch)
        logs = self.step(*self._arguments(first, first.size))
        for piece in rest:
            logs = self.step(*self._arguments(piece, piece.size))
        return logs

    def _build(self) -> None:
        self._model.make_train_function()
        self._keras_function = self._model.train_function
        self._step, self._rehearsal = (self._make_step(learn) for learn in (True, False))

    def _make_step(self, learn: bool) -> Step:
        model, replicas = self._model, self._replicas

        def compute(parts: list[Any], weights: tf.Tensor) -> Any:
            logs = replicas.run(
                lambda data: model.train_step(self._weigh(data)), parts, weights, learn=learn
            )
            return merge_logs(model, replicas, logs, weights, across_workers=learn)

        return Step(model, replicas, compute, self._adapter.spec, learns=True)

    def _arguments(self, batch: Batch, cluster_size: int) -> tuple[list[Any], tf.Tensor]:
        parts, sizes = self._replicas.split(batch)
        return parts, tf.constant(sizes, tf.float32) * (self._replicas.total / cluster_size)

    def _step_together(self, batch: Batch | None, cluster_size: int) -> dict[str, Any]:
        step, failure = self.step, None
        batch = batch if batch and batch.size else None
        parts, weights = self._arguments(batch or self._idle_batch(), cluster_size)
        try:
            step.programs.for_batch(parts)
            if batch is None:
                weights = tf.zeros_like(weights)
            else:
                self._rehearsal(parts, weights)
                self._rehearsal.roll_back()
                self._filler = batch.take([0])
        except StepFailed as error:
            failure = error
        self._vote(failure, each_records=True)
        try:
            logs = step(parts, weights)
        except StepFailed as error:
            self._vote(error, each_records=False)
            raise
        try:
            self._vote(None, each_records=False)
        except PeerFailed:
            step.roll_back()
            raise
        return logs

    def _idle_batch(self) -> Batch:
        """Returns a sample to run with weight zero, since every worker must join the step."""
        self._filler = self._filler or self._adapter.example()
        if self._filler is None:
            raise UsageError("This worker has no data at all. Give each worker some samples.")
        return self._filler

    def _vote(self, failure: StepFailed | None, *, each_records: bool) -> None:
        """Raises on every worker if the step has failed on any."""
        cluster = self._replicas.cluster
        ballots = cluster.gather_bytes(json.dumps(vars(failure)).encode() if failure else b"")
        failed = [index for index, ballot in enumerate(ballots) if ballot]
        if failure is not None and (each_records or failed[0] == cluster.index):
            raise failure
        if failed:
            raise PeerFailed(**json.loads(ballots[failed[0]]))
