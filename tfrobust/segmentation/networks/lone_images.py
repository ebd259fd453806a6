"""Keeps a batch of one image away from oneDNN's reference kernel, which takes seconds."""

from __future__ import annotations

import os
from typing import Any

import keras
import tensorflow as tf


def are_slow() -> bool:
    """Returns whether oneDNN does the convolving. Its fast kernel for one image needs AVX-512."""
    if os.environ.get("TF_ENABLE_ONEDNN_OPTS") != "1" or tf.config.get_visible_devices("GPU"):
        return False
    import cv2

    return not cv2.checkHardwareSupport(13)  # CPU_AVX_512F, which the module does not name.


def at_least_two(model: keras.Model, inputs: Any, **options: Any) -> tf.Tensor:
    """Calls `model`, on a lone image twice over. That changes no normalisation statistic."""
    count = tf.shape(tf.nest.flatten(inputs)[0])[0]
    copies = tf.maximum(3 - count, 1)

    def doubled(batch: tf.Tensor) -> tf.Tensor:
        return tf.tile(batch, [copies, *[1] * (len(batch.shape) - 1)])

    return tf.nest.flatten(model(tf.nest.map_structure(doubled, inputs), **options))[0][:count]


class AtLeastTwo(keras.layers.Wrapper):
    """`at_least_two` as a layer."""

    def call(self, inputs: Any, training: bool | None = None) -> tf.Tensor:
        return at_least_two(self.layer, inputs, training=training)

    def compute_output_spec(self, inputs: Any, training: bool | None = None) -> Any:
        return self.layer.compute_output_spec(inputs)
