"""Layers that halve and double images of any height and width."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf

Shape = tuple[int | None, ...]


@keras.saving.register_keras_serializable("tfrobust")
class MaxPool(keras.layers.MaxPooling2D):
    """`MaxPooling2D`."""


@keras.saving.register_keras_serializable("tfrobust")
class Upsample(keras.layers.Layer):
    """Doubles the first of two inputs, and trims it to the height and width of the second.

    Halving rounds up, so at most one row and one column are trimmed and no pixel is shifted.
    TensorFlow's own resize gradients run neither under XLA nor as deterministic GPU ops, so
    the gradient is written out here.
    """

    def __init__(
        self, *, interpolation: str = "nearest", name: str | None = None, **layer_options: Any
    ) -> None:
        super().__init__(name=name, **layer_options)
        self.interpolation = interpolation

    def call(self, inputs: Sequence[tf.Tensor]) -> tf.Tensor:
        coarse, like = inputs
        doubled = (_nearest if self.interpolation == "nearest" else _bilinear)(coarse)
        size = tf.shape(like)
        trimmed = tf.slice(doubled, [0, 0, 0, 0], [-1, size[1], size[2], -1])
        trimmed.set_shape([*like.shape[:3], coarse.shape[3]])
        return trimmed

    def compute_output_shape(self, input_shape: Sequence[Shape]) -> Shape:
        coarse, like = input_shape
        return (*like[:3], coarse[3])

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "interpolation": self.interpolation}


def _doubled(images: tf.Tensor, method: str) -> tf.Tensor:
    return tf.cast(tf.image.resize(images, 2 * tf.shape(images)[1:3], method), images.dtype)


@tf.custom_gradient
def _nearest(images: tf.Tensor) -> tuple[tf.Tensor, Callable[[tf.Tensor], tf.Tensor]]:
    return _doubled(images, "nearest"), lambda above: 4 * tf.nn.avg_pool2d(above, 2, 2, "VALID")


@tf.custom_gradient
def _bilinear(images: tf.Tensor) -> tuple[tf.Tensor, Callable[[tf.Tensor], tf.Tensor]]:
    def gradient(above: tf.Tensor) -> tf.Tensor:
        # Each pixel fed four along an axis, by 1/4, 3/4, 3/4 and 1/4, and an edge pixel fed
        # the edge in full. Mirroring the gradient by one pixel accounts for that.
        padded = tf.pad(above, [[0, 0], [1, 1], [1, 1], [0, 0]], "SYMMETRIC")
        taps = tf.constant([0.25, 0.75, 0.75, 0.25], above.dtype)
        kernel = tf.tile((taps[:, None] * taps)[..., None, None], [1, 1, images.shape[3], 1])
        return tf.nn.depthwise_conv2d(padded, kernel, [1, 2, 2, 1], "VALID")

    return _doubled(images, "bilinear"), gradient
