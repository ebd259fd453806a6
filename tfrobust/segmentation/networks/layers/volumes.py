"""Layers for volumes of (batch, slices, height, width, channels).

TensorFlow's 3D kernels are slow on a CPU, so these fold the slices into the batch and use 2D ones.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from tfrobust.segmentation.networks.layers.convolution import on_cpu
from tfrobust.segmentation.networks.layers.resampling import Shape, doubled_nearest


@keras.saving.register_keras_serializable("tfrobust")
class StackedConv3D(keras.layers.Conv3D):
    """`Conv3D` that pads alike on all sides. On a CPU it stacks neighbouring slices as channels."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options | {"padding": "same"})

    def convolution_op(self, inputs: tf.Tensor, kernel: Any) -> tf.Tensor:
        margins = [[size // 2] * 2 for size in self.kernel_size]
        if not on_cpu():
            padded = tf.pad(inputs, [[0, 0], *margins, [0, 0]])
            return tf.nn.conv3d(padded, kernel, [1, *self.strides, 1], "VALID")
        depth, step = self.kernel_size[0], self.strides[0]
        if depth > 1:
            padded = tf.pad(inputs, [[0, 0], margins[0], [0, 0], [0, 0], [0, 0]])
            inputs = tf.concat(
                [padded[:, n : (n + 1 - depth) or None : step] for n in range(depth)], -1
            )
        elif step > 1:
            inputs = inputs[:, ::step]
        flat = tf.reshape(
            tf.transpose(kernel, [1, 2, 0, 3, 4]), [*kernel.shape[1:3], -1, self.filters]
        )
        images, padding = fold(inputs), "SAME"
        if self.strides[1:] != (1, 1):
            images, padding = tf.pad(images, [[0, 0], *margins[1:], [0, 0]]), "VALID"
        return unfold(tf.nn.conv2d(images, flat, self.strides[1:], padding), inputs)


@keras.saving.register_keras_serializable("tfrobust")
class Upsample3D(keras.layers.Layer):
    """Doubles the first of two inputs, and trims it to the size of the second.

    Args:
        slices: Whether the slices are doubled too, or only the height and the width.
    """

    def __init__(self, *, slices: bool, **layer_options: Any) -> None:
        super().__init__(**layer_options)
        self.slices = slices

    def call(self, inputs: Sequence[tf.Tensor]) -> tf.Tensor:
        coarse, like = inputs
        doubled = unfold(doubled_nearest(fold(coarse)), coarse)
        if self.slices:
            batch, count, *rest = _shape(doubled)
            flat = tf.reshape(doubled, [batch, count, -1])
            doubled = tf.reshape(tf.concat([flat, flat], 2), [batch, 2 * count, *rest])
        if not (like.shape[1:4].is_fully_defined() and like.shape[1:4] == doubled.shape[1:4]):
            _, count, height, width, _ = _shape(like)
            doubled = doubled[:, :count, :height, :width]
        doubled.set_shape([*like.shape[:4], coarse.shape[4]])
        return doubled

    def compute_output_shape(self, input_shape: Sequence[Shape]) -> Shape:
        coarse, like = input_shape
        return (*like[:4], coarse[4])

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "slices": self.slices}


def fold(volumes: tf.Tensor) -> tf.Tensor:
    """Returns the slices of all volumes as one batch. Images are returned as they are."""
    return volumes if len(volumes.shape) == 4 else tf.reshape(volumes, [-1, *_shape(volumes)[2:]])


def unfold(images: tf.Tensor, like: tf.Tensor) -> tf.Tensor:
    """Undoes `fold(like)`."""
    if len(like.shape) == 4:
        return images
    return tf.reshape(images, [*_shape(like)[:2], *_shape(images)[1:]])


def _shape(tensor: tf.Tensor) -> list[Any]:
    return [known or tf.shape(tensor)[axis] for axis, known in enumerate(tensor.shape)]
