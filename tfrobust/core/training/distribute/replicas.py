"""Runs a step on each replica, weighted by the samples that the replica holds.

Keras averages the replicas' gradients and metrics, which is right only for equal parts. Here a
replica's gradients are scaled by its share of the batch. One that has no samples runs on a copy
of another's, with weight zero, and its metrics are put back.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfrobust.core.training.batches import Batch, tensors_of
from tfrobust.core.training.distribute.cluster import Cluster
from tfrobust.core.training.variables import distinct, moving_statistics

_TPU_STRATEGIES = (tf.distribute.TPUStrategy, tf.distribute.experimental.TPUStrategy)


def needs_static_shapes(strategy: tf.distribute.Strategy) -> bool:
    """Returns whether all replicas run one program, compiled for one shape, as on a TPU."""
    return isinstance(strategy, _TPU_STRATEGIES)


def works_apart_from_host(device: str) -> bool:
    """Returns whether a call returns before `device` has done its work."""
    return tf.DeviceSpec.from_string(device).device_type != "CPU"


@functools.cache
def _form_group(strategy: tf.distribute.MirroredStrategy) -> None:
    """Sums once over the replicas. An error during their first sum would end all later ones."""

    def add_up() -> tf.Tensor:
        return tf.distribute.get_replica_context().all_reduce("SUM", tf.ones(()))

    summed = tf.function(lambda: strategy.run(add_up), autograph=False)()
    for part in strategy.experimental_local_results(summed):
        part.numpy()


@dataclasses.dataclass
class Shards:
    """A batch, cut for this worker's replicas.

    Attributes:
        parts: Each replica's data.
        sizes: How many real samples that is.
        weights: Those sizes, over the mean for all replicas of the cluster.
        tensors: What a traced step takes: the parts, flat, and the weights if they matter.
    """

    parts: list[Any]
    sizes: list[int]
    weights: tf.Tensor
    tensors: list[tf.Tensor]

    @property
    def elements(self) -> int:
        """How many values it holds."""
        return sum(each.shape.num_elements() for each in self.tensors)


class Replicas:
    """The replicas of a model's strategy that belong to this worker."""

    def __init__(self, model: keras.Model) -> None:
        self.model = model
        self.strategy = model.distribute_strategy
        self.cluster = Cluster(self.strategy)
        self.total = self.strategy.num_replicas_in_sync
        self.count = self.total // self.cluster.size
        self.static = needs_static_shapes(self.strategy)
        self.is_tpu = isinstance(self.strategy, _TPU_STRATEGIES)
        try:
            self.devices = list(self.strategy.extended.worker_devices)
        except RuntimeError:  # The default strategy leaves it to TensorFlow.
            self.devices = [tf.identity(0.0).device]
        self.is_accelerated = works_apart_from_host(self.devices[0])
        self._weights = functools.lru_cache(64)(lambda values: tf.constant(values, tf.float32))
        if isinstance(self.strategy, tf.distribute.MirroredStrategy) and self.count > 1:
            _form_group(self.strategy)

    def constant(self, value: Any) -> tf.Tensor:
        """Returns a value that many steps take, on the first device."""
        return self._sent(tf.constant(value), self.devices[0])

    def pieces(self, batch: Batch) -> list[Batch]:
        """Returns `batch`, in two if shapes are static and it does not split evenly."""
        even = batch.size - batch.size % self.count
        if not self.static or even in (0, batch.size):
            return [batch]
        return [batch.take(range(even)), batch.take(range(even, batch.size))]

    def split(self, batch: Batch, *, share: float = 1.0) -> Shards:
        """Cuts a batch that is this `share` of the cluster's, and sends each part to its device."""
        if batch.shards is not None and share == 1:
            return batch.shards
        parts, sizes = [batch.data], [batch.size]
        if self.count > 1:
            spans = np.array_split(range(batch.size), self.count)
            with tf.device("CPU:0"):  # Or the whole batch would go to the first GPU, to be cut.
                parts = [batch.take(span.tolist() or [0]).data for span in spans]
            sizes = list(map(len, spans))
        if self.is_accelerated:
            parts = [
                tf.nest.map_structure(functools.partial(self._sent, device=device), part)
                for part, device in zip(parts, self.devices, strict=True)
            ]
        weights = self._weights(tuple(size * share * self.total / batch.size for size in sizes))
        return Shards(
            parts, sizes, weights, tensors_of([parts, weights if self.total > 1 else None])
        )

    def send_ahead(self, batch: Batch) -> None:
        """Does the work of `split` before the batch is needed."""
        if self.cluster.size == 1:
            batch.shards = self.split(batch)

    def run(
        self, step: Callable[[Any, tf.Tensor, bool], Any], parts: Sequence[Any], weights: tf.Tensor
    ) -> Sequence[Any]:
        """Calls `step` on each replica, with its data, its weight and whether it is the first."""
        turns = itertools.count()  # Replicas are traced one after another.

        def replica_step(data: Any, weight: tf.Tensor) -> Any:  # A TPU needs a plain name.
            return step(data, weight, next(turns) == 0)

        def arguments(context: tf.distribute.experimental.ValueContext) -> Any:
            local = context.replica_id_in_sync_group % self.count
            return parts[local], weights[local]

        if self.total == 1:
            return [self.strategy.run(replica_step, args=(parts[0], weights[0]))]
        distributed = self.strategy.experimental_distribute_values_from_function(arguments)
        return self.strategy.experimental_local_results(
            self.strategy.run(replica_step, distributed)
        )

    @contextlib.contextmanager
    def weighted(self, weight: tf.Tensor, *, learns: bool) -> Iterator[Callable[[], None]]:
        """Weights what the block does to one replica's metrics.

        Yields a function to call after the block, which averages the workers' moving statistics.
        """
        metrics = distinct(self.model.metrics_variables) if self.total > 1 else []
        statistics = moving_statistics(self.model) if learns and self.cluster.size > 1 else []
        before = [tf.identity(variable) for variable in [*metrics, *statistics]]
        yield lambda: _average_changes(statistics, before[len(metrics) :], weight, self.total)
        for variable, value in zip(metrics, before, strict=False):
            variable.assign(tf.where(weight > 0, variable, value))

    def on_all(self, flag: tf.Tensor) -> tf.Tensor:
        """Returns, on each replica, whether `flag` is true on every one."""
        if self.total == 1:
            return flag
        against = tf.cast(~flag, tf.float32)
        return tf.equal(tf.distribute.get_replica_context().all_reduce("SUM", against), 0)

    def _sent(self, leaf: Any, device: str) -> Any:
        # A TPU's own feed copies the inputs of its program.
        if self.is_tpu or not isinstance(leaf, tf.Tensor) or leaf.dtype == tf.string:
            return leaf
        with tf.device(device):
            return tf.identity(leaf)


def _average_changes(
    variables: list[tf.Variable], before: list[tf.Tensor], weight: tf.Tensor, total: int
) -> None:
    if not variables:
        return
    changes = [
        scaled(new - old, weight / total) for new, old in zip(variables, before, strict=True)
    ]
    summed = tf.distribute.get_replica_context().all_reduce("SUM", changes)
    for variable, old, change in zip(variables, before, summed, strict=True):
        variable.assign(old + change)


def scaled(gradient: Any, weight: tf.Tensor) -> Any:
    """Returns `gradient` times `weight`, and zero for a weight of zero whatever it holds."""
    if gradient is None:
        return None
    if isinstance(gradient, tf.IndexedSlices):
        values = scaled(gradient.values, weight)
        return tf.IndexedSlices(values, gradient.indices, gradient.dense_shape)
    return tf.math.multiply_no_nan(gradient, tf.cast(weight, gradient.dtype))
