"""Mean intersection over union, as a Keras metric."""

from __future__ import annotations

from typing import Any

import keras
import tensorflow as tf

from tfrobust.segmentation.networks.layers.convolution import on_cpu
from tfrobust.segmentation.networks.losses import class_bits, flat_labels


@keras.saving.register_keras_serializable("tfrobust")
class MeanIoU(keras.metrics.Metric):
    """The mean IoU of logits against sparse masks, from one confusion matrix.

    A class that is in neither the masks nor the predictions stays out of the mean.

    Attributes:
        confusion_matrix: Pixel counts, with a row for each true class.
    """

    def __init__(
        self,
        num_classes: int,
        *,
        ignore_index: int | None = None,
        name: str = "mean_iou",
        dtype: str = "float32",
    ) -> None:
        super().__init__(name=name, dtype=dtype)
        self.num_classes = int(num_classes)
        self.ignore_index = None if ignore_index is None else int(ignore_index)
        self.confusion_matrix = self.add_variable(
            (self.num_classes, self.num_classes), "zeros", name="confusion_matrix"
        )

    def update_state(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> None:
        logits = tf.convert_to_tensor(y_pred)
        # In floats, since outside XLA a GPU leaves arithmetic on int32 to the host.
        labels = flat_labels(tf.cast(y_true, tf.float32), logits, self.num_classes)
        predicted = tf.reshape(tf.argmax(logits, -1, output_type=tf.int32), [-1])
        counted = (labels >= 0) & (labels < self.num_classes)
        if self.ignore_index is not None:
            counted &= labels != self.ignore_index
        weights = tf.cast(counted, tf.float32)
        if sample_weight is not None:
            given = tf.cast(sample_weight, tf.float32)
            if len(given.shape) != 3:
                given = given[..., 0] if len(given.shape) == 4 else tf.reshape(given, [-1, 1, 1])
            weights *= tf.reshape(tf.broadcast_to(given, tf.shape(logits)[:-1]), [-1])
        classes = tf.cast(tf.where(counted, labels, 0.0), tf.int32)
        counts = _count_pairs(classes, predicted, weights, self.num_classes)
        self.confusion_matrix.assign_add(tf.cast(counts, self.dtype))

    def result(self) -> tf.Tensor:
        matrix = tf.convert_to_tensor(self.confusion_matrix)
        right = tf.linalg.diag_part(matrix)
        union = tf.reduce_sum(matrix, 0) + tf.reduce_sum(matrix, 1) - right
        present = tf.reduce_sum(tf.cast(union > 0, self.dtype))
        return tf.math.divide_no_nan(tf.reduce_sum(tf.math.divide_no_nan(right, union)), present)

    def get_config(self) -> dict[str, Any]:
        options = {"num_classes": self.num_classes, "ignore_index": self.ignore_index}
        return {**super().get_config(), **options}


@keras.saving.register_keras_serializable("tfrobust")
class OverlapIoU(MeanIoU):
    """The mean IoU of classes that may overlap, against masks that have a bit for each."""

    def __init__(self, num_classes: int, **options: Any) -> None:
        super().__init__(num_classes, **options)
        self.totals = self.add_variable((2, self.num_classes), "zeros", name="totals")

    def update_state(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> None:
        is_on, counted = class_bits(y_true, y_pred, self.num_classes, self.ignore_index)
        predicted = tf.cast(tf.reshape(y_pred, [-1, self.num_classes]) > 0, tf.float32)
        sides = is_on * predicted, tf.maximum(is_on, predicted)
        self.totals.assign_add(tf.concat([tf.matmul(counted[None], each) for each in sides], 0))

    def result(self) -> tf.Tensor:
        both, either = tf.unstack(tf.convert_to_tensor(self.totals))
        present = tf.reduce_sum(tf.cast(either > 0, self.dtype))
        return tf.math.divide_no_nan(tf.reduce_sum(tf.math.divide_no_nan(both, either)), present)


def _count_pairs(rows: tf.Tensor, columns: tf.Tensor, weights: tf.Tensor, size: int) -> tf.Tensor:
    """Returns a square matrix that holds the sum of the weights at each row and column."""
    if not on_cpu():  # A product is what an accelerator is fast at, and a scatter what it is not.
        weighted = tf.one_hot(rows, size) * weights[:, None]
        return tf.matmul(weighted, tf.one_hot(columns, size), transpose_a=True)
    # Counting one by one in float32 would stall at 2**24 pixels of one kind in a batch.
    sums = tf.math.unsorted_segment_sum(
        tf.cast(weights, tf.float64), rows * size + columns, size**2
    )
    return tf.reshape(sums, [size, size])
