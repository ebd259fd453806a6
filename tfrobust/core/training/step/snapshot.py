"""The values of variables, kept on their devices, for a step that may raise half-way.

Nothing is copied here: a value shares its memory with the variable until a step writes to that.
"""

from __future__ import annotations

import collections
from collections.abc import Sequence

import tensorflow as tf

from tfrobust.core.guards import tf_private
from tfrobust.core.training.variables import components

_IN_A_GROUP = 64  # The time to optimise a graph grows with the square of this.


class Snapshot:
    """Holds the values that `variables` have now, on every replica."""

    def __init__(self, variables: Sequence[tf.Variable]) -> None:
        self.variables = list(variables)
        by_device = collections.defaultdict(list)
        for part in (part for variable in variables for part in components(variable)):
            by_device[part.device].append(part)
        self._groups = [
            parts[start : start + _IN_A_GROUP]
            for parts in by_device.values()
            for start in range(0, len(parts), _IN_A_GROUP)
        ]
        self._values = self._read()

    def has_saved(self) -> bool:
        """Returns whether the values are those from just before the last step."""
        return True

    def value_of(self, part: tf.Variable) -> tf.Tensor:
        """Returns what one replica's variable held. One that was made since has not changed."""
        return self._values[id(part)] if id(part) in self._values else part.read_value()

    def restore(self) -> None:
        """Puts every value back."""
        for part in (part for parts in self._groups for part in parts):
            part.assign(self._values[id(part)], read_value=False)

    def _read(self) -> dict[int, tf.Tensor]:
        values: dict[int, tf.Tensor] = {}
        for parts in self._groups:
            with tf.device(parts[0].device):
                values.update(zip(map(id, parts), tf_private.read_all(parts), strict=True))
        return values


class TracedSnapshot(Snapshot):
    """One that a traced function takes. Each group of values is stored as one tuple."""

    def __init__(self, variables: Sequence[tf.Variable]) -> None:
        with tf.init_scope():
            super().__init__(variables)
            self._values, self._tuples = {}, []
            for parts in self._groups:
                with tf.device(parts[0].device):
                    self._tuples.append(tf_private.local_variable(tf.raw_ops.OptionalNone()))
            with tf.device("CPU:0"):
                self._saves = tf_private.local_variable(tf.constant(0, tf.int64))
        self._saves_due = 0
        self._restore = tf.function(self._assign_all, autograph=False)

    def save(self) -> list[tf.Operation]:
        """Traces the taking of the values, and returns what a step has to wait for."""
        self._values, done = self._read(), []
        for parts, stored in zip(self._groups, self._tuples, strict=True):
            with tf.device(parts[0].device):
                values = tf.raw_ops.OptionalFromValue(components=list(map(self.value_of, parts)))
                done.append(stored.assign(values, read_value=False))
        with tf_private.strictly_after(done):
            return [self._saves.assign_add(1, read_value=False)]

    def expect_save(self) -> None:
        """Notes that a function which `save` was traced into is about to run."""
        self._saves_due += 1

    def has_saved(self) -> bool:
        due, self._saves_due = self._saves_due, int(self._saves.numpy())
        return due == self._saves_due

    def restore(self) -> None:
        self._restore()

    def _assign_all(self) -> None:
        for parts, stored in zip(self._groups, self._tuples, strict=True):
            with tf.device(parts[0].device):
                values = tf.raw_ops.OptionalGetValue(
                    optional=stored.read_value(),
                    output_types=[part.dtype for part in parts],
                    output_shapes=[part.shape for part in parts],
                )
                for part, value in zip(parts, values, strict=True):
                    part.assign(value, read_value=False)
