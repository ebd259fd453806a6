"""Sums many tensors in few operations, since a small one costs more to schedule than to sum."""

from __future__ import annotations

import collections
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

_LARGEST_STACKED = 4096


def total_of(values: Any) -> tf.Tensor:
    """Returns a sum in which any NaN or infinity shows."""
    values = _widened(tf.convert_to_tensor(values))
    return tf.cast(tf.reduce_sum(values) if values.shape.rank != 0 else values, tf.float32)


def totals_of(function: Callable[..., tf.Tensor], rows: Sequence[Sequence[tf.Tensor]]) -> tf.Tensor:
    """Returns `total_of(function(*row))` for each of `rows`.

    `function` works on each element alone, and a row's tensors have one shape and type.
    """
    groups, totals = alike([row[0] for row in rows]), [tf.zeros(0)]
    for numbers in groups:
        if len(numbers) == 1:
            totals.append(total_of(function(*rows[numbers[0]]))[None])
        else:
            stacks = map(tf.stack, zip(*(rows[number] for number in numbers), strict=True))
            values = tf.reshape(_widened(function(*stacks)), [len(numbers), -1])
            totals.append(tf.cast(tf.reduce_sum(values, 1), tf.float32))
    places = np.argsort([number for numbers in groups for number in numbers]).astype(np.int32)
    return tf.gather(tf.concat(totals, 0), places)


def alike(tensors: Sequence[tf.Tensor]) -> list[list[int]]:
    """Returns the positions of the tensors, in groups that are worth stacking."""
    groups = collections.defaultdict(list)
    for number, each in enumerate(tensors):
        is_small = 0 < (each.shape.num_elements() or 0) <= _LARGEST_STACKED
        groups[(each.dtype, *each.shape) if is_small else number].append(number)
    return list(groups.values())


def _widened(values: tf.Tensor) -> tf.Tensor:
    return values if values.dtype == tf.float64 else tf.cast(values, tf.float32)
