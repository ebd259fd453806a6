"""Takes a batch apart into whole samples."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfrobust.core.storage import original_path
from tfrobust.core.training.batches import Batch, has_rows
from tfrobust.faults import SampleId


@dataclasses.dataclass(frozen=True)
class SampleResult:
    """One sample and the model's answer to it, as NumPy values nested as in the data set.

    Attributes:
        key: The sample's source path where that is known, else its position in the source.
        inputs: What the model was given.
        labels: The targets, or `None` if the data has none.
        outputs: What the model returned.
    """

    key: str | int
    inputs: Any
    labels: Any
    outputs: Any


def samples_of(batch: Batch, outputs: Any) -> Iterator[SampleResult]:
    """Yields each sample of `batch` with its row of `outputs`."""
    inputs, labels, _ = keras.utils.unpack_x_y_sample_weight(batch.data)
    nested = (inputs, labels, outputs)
    columns = [_rows(leaf, batch.size) for leaf in tf.nest.flatten(nested)]
    for sample, values in zip(batch.samples, zip(*columns, strict=True), strict=True):
        yield SampleResult(key_of(sample), *tf.nest.pack_sequence_as(nested, values))


def key_of(sample: SampleId) -> str | int:
    """Returns the path of a sample as the user gave it, or else its position."""
    return original_path(sample.path) if sample.path else sample.item or 0


def _rows(leaf: Any, size: int) -> list[Any]:
    if not has_rows(leaf, size):
        return [None if leaf is None else leaf.numpy()] * size
    if isinstance(leaf, tf.RaggedTensor):
        if leaf.ragged_rank == 1:
            return np.split(leaf.values.numpy(), leaf.row_splits.numpy()[1:-1])
        return [row.numpy() for row in leaf]
    dense = tf.sparse.to_dense(leaf) if isinstance(leaf, tf.SparseTensor) else leaf
    # Copies, so that a sample that is kept does not keep its whole batch.
    return [row.copy() if isinstance(row, np.ndarray) else row for row in dense.numpy()]
