"""Puts around a network what training did to its images, so that a saved model takes any image.

`predict/preparation.py` does the same in NumPy, for images that are predicted in tiles.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

_FILL_VALUES = 1e30


@keras.saving.register_keras_serializable("tfrobust")
class PrepareImages(keras.layers.Layer):
    """Fills missing pixels, and brings images to the range and the scale of the training images.

    Args:
        depth: The type of the training images, if they were read from files.
        full_scale: Their value of white.
        per_volume: Whether a batch is one volume, to bring to a mean of 0 and a deviation of 1.
        resize: The height and width that images are given.
        resize_from: The size for which `resize` holds. Other sizes change by the same factor.
        spacing: The millimetres between the voxels that a 3D network expects. It is only recorded.
        task: What the logits mean. It is only recorded.
    """

    def __init__(
        self,
        *,
        depth: str | None,
        full_scale: float,
        per_volume: bool,
        resize: Sequence[int] | None,
        resize_from: Sequence[int] | None,
        spacing: Sequence[float] | None = None,
        task: str = "semantic",
        **layer_options: Any,
    ) -> None:
        super().__init__(**layer_options)
        self.depth = depth
        self.full_scale = full_scale
        self.per_volume = per_volume
        self.resize = resize and tuple(resize)
        self.resize_from = resize_from and tuple(resize_from)
        self.spacing = spacing and tuple(spacing)
        self.task = task

    @property
    def settings(self) -> dict[str, Any]:
        """The arguments that say what is done."""
        names = ("depth", "full_scale", "per_volume", "resize", "resize_from", "spacing", "task")
        return {name: getattr(self, name) for name in names}

    def call(self, images: tf.Tensor) -> tf.Tensor:
        if self.depth is not None:
            images = self._in_range(images)
        for axis, length in enumerate(self.resize or (), 1):
            if self.resize_from is not None:
                usual = self.resize_from[axis - 1]
                length = tf.maximum((2 * tf.shape(images)[axis] * length + usual) // (2 * usual), 1)
            images = _resampled(images, axis, length)
        return images

    def compute_output_shape(self, input_shape: Any) -> Any:
        return (input_shape[0], None, None, input_shape[3]) if self.resize else input_shape

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), **self.settings}

    def _in_range(self, images: tf.Tensor) -> tf.Tensor:
        images = tf.where(images != images, _FILL_VALUES, images)  # TFLite has no is_nan.
        images = tf.clip_by_value(images, -_FILL_VALUES, _FILL_VALUES)
        measured = tf.reduce_min(_one_if(tf.abs(images) < _FILL_VALUES), -1, keepdims=True)
        images, rank = images * measured, len(images.shape)
        filled = images + (1 - measured) * _mean(images, measured, [1, 2] if rank == 4 else [2, 3])
        if not self.per_volume:
            return filled * self._depth_factor(images)
        of_a_volume = list(range(rank - 4, rank - 1))
        mean = _mean(images, measured, of_a_volume)
        std = tf.sqrt(_mean(tf.square((images - mean) * measured), measured, of_a_volume))
        return (filled - mean) / (std + _one_if(std <= 0))

    def _depth_factor(self, images: tf.Tensor) -> tf.Tensor | float:
        of_an_image = list(range(len(images.shape) - 3, len(images.shape)))
        peak = tf.reduce_max(images, of_an_image, keepdims=True)
        fraction = tf.reduce_max(images - tf.floor(images), of_an_image, keepdims=True)
        factor = 1.0
        if self.depth != "float32":
            factor += _one_if((fraction > 0) & (peak <= 1)) * (self.full_scale - 1)
        if self.depth == "uint8" or self.full_scale == 1:
            white = 255 + _one_if(peak > 255) * (4095 - 255) + _one_if(peak > 4095) * (65535 - 4095)
            is_deeper = _one_if((fraction <= 0) & (peak > 2 * self.full_scale))
            factor = factor * (1 - is_deeper) + is_deeper * self.full_scale / white
        return factor


@keras.saving.register_keras_serializable("tfrobust")
class RestoreSize(keras.layers.Layer):
    """Gives logits the height and width of their images, if those were `resized`."""

    def __init__(self, *, resized: bool, **layer_options: Any) -> None:
        super().__init__(**layer_options)
        self.resized = resized

    def call(self, logits: tf.Tensor, images: tf.Tensor) -> tf.Tensor:
        return tf.image.resize(logits, tf.shape(images)[1:3]) if self.resized else logits

    def compute_output_shape(self, logits_shape: Any, images_shape: Any) -> Any:
        return logits_shape

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "resized": self.resized}


def with_preparation(network: keras.Model, **settings: Any) -> keras.Model:
    """Returns a model that prepares images for `network`. The settings are `PrepareImages`'s.

    A network with a fixed input size keeps it.
    """
    if any(network.input.shape[1:3]):
        settings |= {"resize": None, "resize_from": None}
    if settings["depth"] is None and settings["resize"] is None:
        return network
    images = keras.Input(network.input.shape[1:], name="image")
    logits = network(PrepareImages(**settings, dtype="float32", name="preparation")(images))
    restore = RestoreSize(resized=settings["resize"] is not None, dtype="float32", name="logits")
    return keras.Model(images, restore(logits, images), name=network.name)


def network_of(model: keras.Model) -> keras.Model:
    """Returns what `with_preparation` was given, or `model` itself if it is not from there."""
    kinds = [type(layer) for layer in model.layers]
    return (
        model.layers[2]
        if kinds[1::2] == [PrepareImages, RestoreSize] and len(kinds) == 4
        else model
    )


def _one_if(condition: tf.Tensor) -> tf.Tensor:
    return tf.cast(condition, tf.float32)


def _mean(values: tf.Tensor, measured: tf.Tensor, axes: list[int]) -> tf.Tensor:
    """Returns the mean of the measured values, where the others are 0."""
    for axis in reversed(axes):  # Short sums keep the precision of float32.
        values, measured = (tf.reduce_sum(each, axis, keepdims=True) for each in (values, measured))
    return values / tf.maximum(measured, 1)


def _resampled(images: tf.Tensor, axis: int, length: tf.Tensor | int) -> tf.Tensor:
    """Resizes one axis as Pillow's bilinear filter does. TensorFlow's own cannot be exported."""
    old = tf.cast(tf.shape(images)[axis], tf.float32)
    step = old / tf.cast(length, tf.float32)
    reach = tf.maximum(step, 1)
    centres = (tf.cast(tf.range(length), tf.float32)[:, None] + 0.5) * step - 0.5
    taps = tf.range(tf.cast(2 * reach, tf.int32) + 2)
    places = tf.floor(centres - reach) + tf.cast(taps, tf.float32)
    weights = tf.nn.relu(1 - tf.abs(places - centres) / reach)
    weights *= _one_if((places >= 0) & (places < old))
    weights /= tf.reduce_sum(weights, 1, keepdims=True)
    places = tf.cast(tf.minimum(tf.maximum(places, 0), old - 1), tf.int32)
    weights = weights[:, :, None, None] if axis == 1 else weights[:, :, None]
    return tf.reduce_sum(tf.gather(images, places, axis=axis) * weights, axis + 1)
