"""The adapter for arrays. They are in memory, so no sample can fail to load."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfrobust.core.guards.tfdata.keyed_dataset import length_of
from tfrobust.core.training import keras_private
from tfrobust.core.training.adapters.adapter import Adapter
from tfrobust.core.training.adapters.census import census_of_columns
from tfrobust.core.training.adapters.dataset import elements_or_errors, without_absent
from tfrobust.core.training.batches import Batch
from tfrobust.faults import Account


class ArrayAdapter(Adapter):
    """Arrays, shuffled and batched by Keras together with the position of each row."""

    has_stable_ids = True

    def __init__(self, arrays: tuple[Any, Any, Any], account: Account, **batching: Any) -> None:
        super().__init__(account)
        self._arrays = [leaf for leaf in keras.tree.flatten(arrays) if leaf is not None]
        account.total = count = self._arrays[0].shape[0]
        x, y, sample_weight = arrays
        self._batches = keras_private.adapt((x, np.arange(count)), y, sample_weight, **batching)
        labels = [each for each in keras.tree.flatten(y)[:1] if not _is_composite(each)]
        account.census = lambda: census_of_columns([np.arange(count), *labels * (y is not None)])
        self._is_x_alone = y is None
        self.spec = self._apart(without_absent(self._batches.element_spec))[0]
        self._has_absent_parts = any(leaf is None for leaf in tf.nest.flatten(self.spec))
        self.length = length_of(self._batches)

    def read(self, number: int) -> Iterator[Batch]:
        for element in elements_or_errors(self._batches):
            if isinstance(element, tf.errors.OpError):
                raise element
            yield Batch(
                *self._apart(without_absent(element) if self._has_absent_parts else element)
            )

    def example(self) -> Batch | None:
        return next(self.read(0), None)

    def identity(self) -> str:
        return self.fingerprint()

    def fingerprint(self) -> str:
        """The values that are no plain array of numbers have a digest of their own, after a `+`."""
        digest, others = hashlib.sha256(), []
        for array in self._arrays:
            digest.update(repr(tuple(array.shape)).encode())
            if isinstance(array, (np.ndarray, tf.Tensor)) and np.asarray(array).dtype != object:
                digest.update(_bytes_of(array))
            else:
                others += [hashlib.sha256(_bytes_of(each)).digest() for each in _parts_of(array)]
        rest = f"+{hashlib.sha256(b''.join(others)).hexdigest()}" if others else ""
        return digest.hexdigest() + rest

    def skip(self, number: int) -> bool:
        return True

    def _apart(self, element: Any) -> tuple[Any, Any]:
        """Splits an element into the batch that Keras would have made, and its row numbers."""
        (x, positions), *rest = element
        if self._is_x_alone and not isinstance(x, tuple):
            return x, positions
        return (x, *rest), positions


def _is_composite(array: Any) -> bool:
    """Returns whether it is ragged or sparse, of TensorFlow or of SciPy."""
    return isinstance(array, tf.RaggedTensor | tf.SparseTensor) or hasattr(array, "tocoo")


def _parts_of(array: Any) -> list[Any]:
    if hasattr(array, "tocoo"):
        listed = array.tocoo()
        return [listed.row, listed.col, listed.data]
    return tf.nest.flatten(array, expand_composites=True)


def _bytes_of(array: Any) -> bytes | memoryview:
    values = np.ascontiguousarray(array).reshape(-1)
    return repr(values.tolist()).encode() if values.dtype == object else values.view(np.uint8).data
