"""A snapshot of variables, kept on their devices, and the test that they are finite."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from tfrobust.guards import tf_private
from tfrobust.training.variables import components


class Transaction:
    """Saves and restores variables on every replica, each in one compiled call.

    A saved variable shares its buffer with the snapshot until the step writes to it.
    """

    def __init__(self, variables: Sequence[tf.Variable]) -> None:
        self.variables = list(variables)
        parts = [part for variable in variables for part in components(variable)]
        self._pairs = [(part, tf_private.local_variable(part)) for part in parts]
        # One that starts at infinity, such as a running minimum, is not expected to be finite.
        self._checked = [part for part in parts if part.dtype.is_floating and _is_finite(part)]
        self.save = tf.function(self._save, autograph=False).get_concrete_function()
        self.restore = tf.function(self._restore, autograph=False)

    def sums(self) -> list[tf.Tensor]:
        """Returns sums that are finite if the variables are. Traced into the step."""
        return [total_of(part) for part in self._checked]

    def first_non_finite(self) -> str | None:
        """Returns the name of a variable that has become NaN or infinite."""
        checked = {id(part) for part in self._checked}
        for part, saved in self._pairs:
            if id(part) in checked and not _is_finite(part) and _is_finite(saved):
                return part.name.split(":")[0]
        return None

    def _save(self) -> None:
        for part, saved in self._pairs:
            with tf.device(part.device):
                saved.assign(part, read_value=False)

    def _restore(self) -> None:
        for part, saved in self._pairs:
            with tf.device(part.device):
                part.assign(saved, read_value=False)


def total_of(values: tf.Tensor) -> tf.Tensor:
    """Returns a sum in which any NaN or infinity shows. An overflow is a harmless false alarm."""
    values = tf.convert_to_tensor(values)
    if values.dtype != tf.float64:
        values = tf.cast(values, tf.float32)
    return tf.cast(tf.reduce_sum(values), tf.float32)


def _is_finite(variable: tf.Variable) -> bool:
    return bool(np.isfinite(variable.numpy()).all())
