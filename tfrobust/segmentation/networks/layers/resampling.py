"""Layers that halve, double, pad and trim images of any height and width."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf

from tfrobust.segmentation.networks.layers.convolution import on_cpu

Shape = tuple[int | None, ...]

# The name by which the ONNX export knows a resize to be an exact doubling.
DOUBLED_SIZE = "tfrobust_doubled_size"


@keras.saving.register_keras_serializable("tfrobust")
class MaxPool(keras.layers.MaxPooling2D):
    """Halves an image, rounding up, with a gradient that is faster on a CPU than the stock one.

    Where several pixels of a window tie, they share its gradient.
    """

    def call(self, inputs: tf.Tensor, training: bool | None = None) -> tf.Tensor:
        halves = (self.pool_size, self.strides, self.padding) == ((2, 2), (2, 2), "same")
        return _max_pool(inputs) if training and halves and on_cpu() else super().call(inputs)


@keras.saving.register_keras_serializable("tfrobust")
class Upsample(keras.layers.Layer):
    """Doubles the first of two inputs, and trims it to the height and width of the second.

    Halving rounds up, so at most one row and one column are trimmed and no pixel is shifted.
    TensorFlow's own resize gradients run neither under XLA nor as deterministic GPU ops, so
    the gradient is written out here.
    """

    def __init__(self, *, interpolation: str = "nearest", **layer_options: Any) -> None:
        super().__init__(**layer_options)
        self.interpolation = interpolation

    def call(self, inputs: Sequence[tf.Tensor]) -> tf.Tensor:
        coarse, like = inputs
        return _trimmed(
            (doubled_nearest if self.interpolation == "nearest" else _bilinear)(coarse), like
        )

    def compute_output_shape(self, input_shape: Sequence[Shape]) -> Shape:
        coarse, like = input_shape
        return (*like[:3], coarse[3])

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "interpolation": self.interpolation}


@keras.saving.register_keras_serializable("tfrobust")
class PadToMultiple(keras.layers.Layer):
    """Adds zeros below and to the right of images, until each side is a multiple of `multiple`."""

    def __init__(self, multiple: int, **layer_options: Any) -> None:
        super().__init__(**layer_options)
        self.multiple = multiple

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        sides = (inputs.shape[axis] or tf.shape(inputs)[axis] for axis in (1, 2))
        below, right = (self.multiple - 1 - (side - 1) % self.multiple for side in sides)
        padded = tf.pad(inputs, [[0, 0], [0, below], [0, right], [0, 0]])
        padded.set_shape(self.compute_output_shape(tuple(inputs.shape)))
        return padded

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        batch, *sides, channels = input_shape
        return batch, *(side and side + -side % self.multiple for side in sides), channels

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "multiple": self.multiple}


@keras.saving.register_keras_serializable("tfrobust")
class Trim(keras.layers.Layer):
    """Cuts the first of two inputs to the height and width of the second."""

    def call(self, inputs: Sequence[tf.Tensor]) -> tf.Tensor:
        return _trimmed(*inputs)

    def compute_output_shape(self, input_shape: Sequence[Shape]) -> Shape:
        images, like = input_shape
        return (*like[:3], images[3])


def _doubled(images: tf.Tensor, method: str) -> tf.Tensor:
    if tf.__internal__.get_enclosing_xla_context() is not None:
        return _doubled_along(_doubled_along(images, 1, method), 2, method)
    known = images.shape[1:3]
    if known.is_fully_defined():
        size = [2 * side for side in known]
    else:
        size = tf.multiply(tf.shape(images)[1:3], 2, name=DOUBLED_SIZE)
    return tf.cast(tf.image.resize(images, size, method), images.dtype)


def _doubled_along(images: tf.Tensor, axis: int, method: str) -> tf.Tensor:
    """Doubles one axis by sums that XLA fuses. Of a resize it makes a gather and a product."""
    shape = [known or tf.shape(images)[n] for n, known in enumerate(images.shape)]
    if method == "nearest":
        twice = [*shape[: axis + 1], 2, *shape[axis + 1 :]]
        pairs = tf.broadcast_to(tf.expand_dims(images, axis + 1), twice)
    else:
        lead = (slice(None),) * axis
        first, but_last, but_first, last = (
            images[(*lead, part)] for part in (slice(1), slice(-1), slice(1, None), slice(-1, None))
        )
        neighbours = tf.concat([first, but_last], axis), tf.concat([but_first, last], axis)
        pairs = tf.stack([0.75 * images + 0.25 * each for each in neighbours], axis + 1)
    shape[axis] *= 2
    return tf.reshape(pairs, shape)


def _trimmed(images: tf.Tensor, like: tf.Tensor) -> tf.Tensor:
    if like.shape[1:3].is_fully_defined() and like.shape[1:3] == images.shape[1:3]:
        return images
    size = tf.shape(like)
    trimmed = images[:, : size[1], : size[2]]
    trimmed.set_shape([*like.shape[:3], images.shape[3]])
    return trimmed


def _window_sums(images: tf.Tensor) -> tf.Tensor:
    return 4 * tf.nn.avg_pool2d(images, 2, 2, "VALID")


@tf.custom_gradient
def _max_pool(images: tf.Tensor) -> tuple[tf.Tensor, Callable[[tf.Tensor], tf.Tensor]]:
    pooled = tf.nn.max_pool2d(images, 2, 2, "SAME")

    def gradient(above: tf.Tensor) -> tf.Tensor:
        is_greatest = tf.cast(images == _trimmed(_doubled(pooled, "nearest"), images), above.dtype)
        odd = tf.shape(images) % 2
        ties = _window_sums(tf.pad(is_greatest, [[0, 0], [0, odd[1]], [0, odd[2]], [0, 0]]))
        return is_greatest * _trimmed(_doubled(above / ties, "nearest"), images)

    return pooled, gradient


@tf.custom_gradient
def doubled_nearest(images: tf.Tensor) -> tuple[tf.Tensor, Callable[[tf.Tensor], tf.Tensor]]:
    return _doubled(images, "nearest"), _window_sums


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
