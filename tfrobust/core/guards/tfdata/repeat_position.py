"""Lets a resume jump to any position in an endless `repeat`, without reading up to it.

Each key gets one more column, which holds the number of the repetition and the index in it.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
import tensorflow as tf

from tfrobust.core.guards.tf_private import inline_map
from tfrobust.core.guards.tfdata.keyed_dataset import KeyedDataset

Dataset: TypeAlias = tf.data.Dataset

_PLACES_IN_A_REPETITION = 2**34
# Positions are negative, which tells them from the keys of samples.
_FIRST_PLACE = -(2**62)


class RepeatPosition:
    """Replaces one endless `repeat` with one that can start at any position."""

    def __init__(self) -> None:
        self._first_repetition = self._skipped = 0
        self._repetitions = itertools.count()

    def repeated(self, keyed: KeyedDataset) -> Dataset:
        """Returns the elements of `keyed` for ever, with their positions added to their keys."""
        elements, is_batched, is_scalar = keyed.elements, keyed.batched, not keyed.key_shape.rank

        def placed(place: tf.Tensor, element: tuple[Any, ...]) -> tuple[Any, ...]:
            key = tf.expand_dims(element[0], -1) if is_scalar else element[0]
            column = tf.fill([tf.shape(key)[0], 1], place) if is_batched else tf.reshape(place, [1])
            return tf.concat([key, column], -1), *element[1:]

        def repetition(_: tf.Tensor) -> Dataset:
            first = tf.reshape(
                tf.numpy_function(keyed.relay.callback(self._next), [], tf.int64), []
            )
            return Dataset.zip((Dataset.range(first, first + _PLACES_IN_A_REPETITION), elements))

        def begin(_: tf.Tensor) -> Dataset:
            skipped = tf.numpy_function(keyed.relay.callback(self._begin), [], tf.int64)
            return repetitions.skip(tf.reshape(skipped, []))

        once = Dataset.from_tensors(0)
        repetitions = once.flat_map(tf.autograph.experimental.do_not_convert(repetition)).repeat()
        return inline_map(once.flat_map(tf.autograph.experimental.do_not_convert(begin)), placed)

    @staticmethod
    def place_of(keys: Any) -> list[int]:
        """Returns the repetition of a batch's last sample, and its index in that repetition."""
        return list(divmod(int(np.asarray(keys)[-1, -1]) - _FIRST_PLACE, _PLACES_IN_A_REPETITION))

    def start_at(self, repetition: int, place: int, shuffles: Sequence[Dataset]) -> None:
        """Makes the next iterator start at this position, and advances `shuffles` to match."""
        self._first_repetition, self._skipped = repetition, place
        for shuffle in shuffles:
            use_orders(shuffle, repetition)

    def _begin(self) -> np.int64:
        self._repetitions, skipped = itertools.count(self._first_repetition), self._skipped
        self._first_repetition = self._skipped = 0
        return np.int64(skipped)

    def _next(self) -> np.int64:
        return np.int64(_FIRST_PLACE + next(self._repetitions) * _PLACES_IN_A_REPETITION)


def use_orders(shuffle: Dataset, count: int) -> None:
    """Advances a shuffle by `count` epochs without reading it. Each new iterator does one."""
    zero = Dataset.from_tensors(np.int64(0))
    unread = Dataset.choose_from_datasets([zero, inline_map(shuffle, lambda *_: np.int64(0))], zero)
    options = tf.data.Options()
    options.autotune.enabled = options.experimental_warm_start = False
    options.experimental_optimization.apply_default_optimizations = False
    for _ in unread.repeat().take(count).batch(max(count, 1)).with_options(options):
        pass
