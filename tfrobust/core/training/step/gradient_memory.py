"""Memory for the gradients of an XLA step on the CPU, which lasts from one step to the next.

A step that is judged before its update holds all its gradients at once. XLA would ask the system
for that memory in each step, and touching new pages takes a fifth of a wide model's time. A GPU's
allocator keeps its memory, and needs none of this.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tfrobust.core.guards import tf_private

_LEAST_ELEMENTS = 2**16


class GradientMemory:
    """Variables that are only written to. XLA then computes each gradient in its variable."""

    def __init__(self) -> None:
        self._variables: dict[tuple[Any, ...], tf.Variable] = {}

    def hold(self, gradients: Sequence[Any]) -> None:
        """Traces the storing of each large, dense gradient."""
        for number, each in enumerate(gradients):
            if isinstance(each, tf.Tensor) and (each.shape.num_elements() or 0) >= _LEAST_ELEMENTS:
                if (key := (number, each.dtype, *each.shape)) not in self._variables:
                    with tf.init_scope():
                        zeros = tf.zeros(each.shape, each.dtype)
                    self._variables[key] = tf_private.local_variable(zeros)
                # Through the handle, so that the step does not count it among its variables.
                tf.raw_ops.AssignVariableOp(resource=self._variables[key].handle, value=each)
