"""The values of variables, kept on their devices, for a step that may raise half-way.

Nothing is copied here: a value shares its memory with the variable until a step writes to that.
"""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Sequence

import tensorflow as tf

from tfrobust.core.guards import tf_private
from tfrobust.core.training.variables import components

_IN_A_GROUP = 64  # The time to optimise a graph grows with the square of this.


class Snapshot:
    """Saves the values of `variables` on every replica. Each group is stored as one tuple."""

    def __init__(self, variables: Sequence[tf.Variable]) -> None:
        self.variables = list(variables)
        by_device = collections.defaultdict(list)
        for part in (part for variable in variables for part in components(variable)):
            by_device[part.device].append(part)
        self._groups = []
        with tf.init_scope():
            for device, parts in by_device.items():
                for start in range(0, len(parts), _IN_A_GROUP):
                    with tf.device(device):
                        stored = tf_private.local_variable(tf.raw_ops.OptionalNone())
                    self._groups.append((parts[start : start + _IN_A_GROUP], stored))
            with tf.device("CPU:0"):
                self._saves = tf_private.local_variable(tf.constant(0, tf.int64))
        self._saves_due = 0
        self._values: dict[int, tf.Tensor] = {}

    @classmethod
    def taken(cls, variables: Sequence[tf.Variable]) -> Snapshot:
        """Returns a snapshot of the values that `variables` have now."""
        (snapshot := cls(variables)).save()
        return snapshot

    def save(self) -> list[tf.Operation]:
        """Takes the values, or traces that. Returns what a traced step has to wait for."""
        done = []
        for parts, stored in self._groups:
            with tf.device(stored.device):
                values = tf_private.read_all(parts)
                self._values.update(zip(map(id, parts), values, strict=True))
                together = tf.raw_ops.OptionalFromValue(components=values)
                done.append(stored.assign(together, read_value=False))
        with tf_private.strictly_after(done):
            return [self._saves.assign_add(1, read_value=False)]

    def expect_save(self) -> None:
        """Notes that a step which begins with `save` is about to run."""
        self._saves_due += 1

    def has_saved(self) -> bool:
        """Returns whether the values are those from just before the last step."""
        due, self._saves_due = self._saves_due, int(self._saves.numpy())
        return due == self._saves_due

    def value_of(self, part: tf.Variable) -> tf.Tensor:
        """Returns what one replica's variable held. One that was made since has not changed."""
        return self._values[id(part)] if id(part) in self._values else part.read_value()

    @functools.cached_property
    def restore(self) -> Callable[[], None]:
        """Puts every value back."""
        return tf.function(self._assign_all, autograph=False)

    def _assign_all(self) -> None:
        for parts, stored in self._groups:
            with tf.device(stored.device):
                values = tf.raw_ops.OptionalGetValue(
                    optional=stored.read_value(),
                    output_types=[part.dtype for part in parts],
                    output_shapes=[part.shape for part in parts],
                )
                for part, value in zip(parts, values, strict=True):
                    part.assign(value, read_value=False)
