"""Runs a step on each replica, weighted by the samples that the replica holds.

Keras averages the replicas' gradients and metrics, which is right only for equal parts. Here a
replica's gradients are scaled by its share of the batch. One that has no samples runs on a copy
of another's, with weight zero, and its metrics are put back.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfrobust.training.batches import Batch
from tfrobust.training.distribute.cluster import Cluster
from tfrobust.training.variables import distinct, optimizers_of

StepFunction = Callable[[Any], Any]


def needs_static_shapes(strategy: tf.distribute.Strategy) -> bool:
    """Returns whether all replicas run one program, compiled for one shape, as on a TPU."""
    return isinstance(strategy, tf.distribute.TPUStrategy)


class Replicas:
    """The replicas of a model's strategy that belong to this worker."""

    def __init__(self, model: keras.Model) -> None:
        self.model = model
        self.strategy = model.distribute_strategy
        self.cluster = Cluster(self.strategy)
        self.total = self.strategy.num_replicas_in_sync
        self.count = self.total // self.cluster.size
        self.static = needs_static_shapes(self.strategy)

    def pieces(self, batch: Batch) -> list[Batch]:
        """Returns `batch`, in two if shapes are static and it does not split evenly."""
        even = batch.size - batch.size % self.count
        if not self.static or even in (0, batch.size):
            return [batch]
        return [batch.take(range(even)), batch.take(range(even, batch.size))]

    def split(self, batch: Batch) -> tuple[list[Any], list[int]]:
        """Returns each replica's data, and how many real samples that is."""
        if self.count == 1:
            return [batch.data], [batch.size]
        sizes = [len(part) for part in np.array_split(range(batch.size), self.count)]
        ends = np.cumsum(sizes).tolist()
        spans = [
            (end - size, end) if size else (0, 1) for size, end in zip(sizes, ends, strict=True)
        ]
        return [batch.take(range(*span)).data for span in spans], sizes

    def run(
        self, step: StepFunction, parts: Sequence[Any], weights: tf.Tensor, *, learn: bool
    ) -> tuple[Any, ...]:
        """Returns what `step` gives on each replica. Traced.

        Args:
            step: A model's `train_step`, `test_step` or `predict_step`.
            parts: Each replica's data.
            weights: Each replica's samples, over the mean for all replicas of the cluster.
            learn: Whether the optimizers act. Without them, no worker waits for another.
        """
        if self.total == 1:
            return (self.strategy.run(step, args=(parts[0],)),)
        current = threading.local()

        def replica(data: Any, weight: tf.Tensor) -> Any:
            current.weight = weight
            metrics = distinct(self.model.metrics_variables)
            statistics = self._moving_statistics() if learn and self.cluster.size > 1 else []
            before = [tf.identity(variable) for variable in [*metrics, *statistics]]
            outputs = step(data)
            for variable, value in zip(metrics, before, strict=False):
                variable.assign(tf.where(weight > 0, variable, value))
            _average_changes(statistics, before[len(metrics) :], weight / self.total)
            return outputs

        def arguments(context: tf.distribute.experimental.ValueContext) -> Any:
            local = context.replica_id_in_sync_group % self.count
            return parts[local], weights[local]

        distributed = self.strategy.experimental_distribute_values_from_function(arguments)
        with _intercepted(optimizers_of(self.model), (lambda: current.weight) if learn else None):
            return self.strategy.experimental_local_results(self.strategy.run(replica, distributed))

    def _moving_statistics(self) -> list[tf.Variable]:
        """Returns the weights that a forward pass changes, which would differ between workers."""
        weights = self.model.non_trainable_weights
        return distinct(
            each for each in weights if "moving_" in each.name and "float" in each.dtype
        )


def _average_changes(
    variables: list[tf.Variable], before: list[tf.Tensor], share: tf.Tensor
) -> None:
    if not variables:
        return
    changes = [_scaled(new - old, share) for new, old in zip(variables, before, strict=True)]
    summed = tf.distribute.get_replica_context().all_reduce("SUM", changes)
    for variable, old, change in zip(variables, before, summed, strict=True):
        variable.assign(old + change)


def _scaled(gradient: Any, weight: tf.Tensor) -> Any:
    if gradient is None:
        return None
    if isinstance(gradient, tf.IndexedSlices):
        values = _scaled(gradient.values, weight)
        return tf.IndexedSlices(values, gradient.indices, gradient.dense_shape)
    return tf.math.multiply_no_nan(gradient, tf.cast(weight, gradient.dtype))


@contextlib.contextmanager
def _intercepted(
    optimizers: Sequence[keras.optimizers.Optimizer], weight: Callable[[], tf.Tensor] | None
) -> Iterator[None]:
    """Makes `apply` scale its gradients by `weight()`, or do nothing if there is no weight."""

    def replacement(apply: Callable[..., None]) -> Callable[..., None]:
        def weighted_apply(grads: Any, trainable_variables: Any = None) -> None:
            if weight is not None:
                apply([_scaled(gradient, weight()) for gradient in grads], trainable_variables)

        return weighted_apply

    wrapped = {id(each.inner_optimizer) for each in optimizers if _is_wrapper(each)}
    outermost = [each for each in optimizers if id(each) not in wrapped]
    for optimizer in outermost:
        vars(optimizer)["apply"] = replacement(optimizer.apply)
    try:
        yield
    finally:
        for optimizer in outermost:
            del vars(optimizer)["apply"]


def _is_wrapper(optimizer: keras.optimizers.Optimizer) -> bool:
    return isinstance(optimizer, keras.optimizers.LossScaleOptimizer)
