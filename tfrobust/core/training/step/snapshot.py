"""A copy of variables, kept on their devices, for a step that may raise half-way."""

from __future__ import annotations

from collections.abc import Sequence

import tensorflow as tf

from tfrobust.core.guards import tf_private
from tfrobust.core.training.variables import components


class Snapshot:
    """Holds the values that `variables` have on every replica, as it is made or saved.

    A saved variable shares its memory with the snapshot until a step writes to it.
    """

    def __init__(self, variables: Sequence[tf.Variable]) -> None:
        self.variables = list(variables)
        parts = [part for variable in variables for part in components(variable)]
        self._pairs = {id(part): (part, tf_private.local_variable(part)) for part in parts}
        with tf.init_scope(), tf.device("CPU:0"):
            self._saves = tf_private.local_variable(tf.constant(0, tf.int64))
        self._saves_due = 0
        self._restore = tf.function(self._assign_all, autograph=False)

    def expect_save(self) -> None:
        """Notes that a function which `save` was traced into is about to run."""
        self._saves_due += 1

    def has_saved(self) -> bool:
        """Returns whether the last such function got that far. If not, its step never began."""
        due, self._saves_due = self._saves_due, int(self._saves.numpy())
        return due == self._saves_due

    def save(self) -> list[tf.Operation]:
        """Takes the current values. If traced, it returns what a step has to wait for."""
        done = []
        for part, saved in self._pairs.values():
            with tf.device(part.device):
                done.append(saved.assign(part, read_value=False))
        with tf_private.strictly_after(done):
            return [self._saves.assign_add(1, read_value=False)]

    def value_of(self, part: tf.Variable) -> tf.Variable:
        """Returns what one replica's variable held. One that was made since has not changed."""
        return self._pairs.get(id(part), (part, part))[1]

    def restore(self) -> None:
        """Puts every value back, in one call."""
        self._restore()

    def _assign_all(self) -> None:
        for part, saved in self._pairs.values():
            with tf.device(part.device):
                part.assign(saved, read_value=False)
