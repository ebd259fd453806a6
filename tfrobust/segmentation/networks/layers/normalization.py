"""Batch normalisation that trains faster than the stock layer."""

from __future__ import annotations

from typing import Any

import keras
import tensorflow as tf

from tfrobust.segmentation.networks.layers.volumes import fold, unfold


@keras.saving.register_keras_serializable("tfrobust")
class FusedBatchNormalization(keras.layers.BatchNormalization):
    """`BatchNormalization` of images or volumes, with one kernel for each direction of training."""

    def call(self, inputs: Any, training: bool | None = None, mask: Any = None) -> Any:
        if not (training and self.trainable) or self.compute_dtype == "float64":
            return super().call(inputs, training=training, mask=mask)
        outputs, mean, variance = tf.compat.v1.nn.fused_batch_norm(
            fold(inputs), self.gamma.value, self.beta.value, epsilon=self.epsilon
        )
        has_pixels = tf.size(inputs) > 0  # A short last batch can leave a replica none.
        for moving, seen in (self.moving_mean, mean), (self.moving_variance, variance):
            moving.assign(moving + tf.where(has_pixels, seen - moving, 0) * (1 - self.momentum))
        return unfold(outputs, inputs)
