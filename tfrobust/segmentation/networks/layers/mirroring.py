"""Two layers between which a model predicts each image and its mirror image, outside training."""

from __future__ import annotations

from typing import Any

import keras
import tensorflow as tf


@keras.saving.register_keras_serializable("tfrobust")
class AddMirrorImages(keras.layers.Layer):
    """Doubles a batch: the second half is the first, mirrored left to right."""

    def call(self, inputs: tf.Tensor, training: bool | None = None) -> tf.Tensor:
        return (
            inputs
            if training
            else tf.concat([inputs, tf.reverse(inputs, [len(inputs.shape) - 2])], 0)
        )

    def compute_output_shape(self, input_shape: Any) -> Any:
        return input_shape


@keras.saving.register_keras_serializable("tfrobust")
class AverageMirrorImages(keras.layers.Layer):
    """Mirrors the second half of a batch back, and averages it with the first."""

    def call(self, inputs: tf.Tensor, training: bool | None = None) -> tf.Tensor:
        if training:
            return inputs
        plain, mirrored = tf.split(inputs, 2)
        return (plain + tf.reverse(mirrored, [len(inputs.shape) - 2])) / 2

    def compute_output_shape(self, input_shape: Any) -> Any:
        return input_shape


def without_mirroring(model: keras.Model) -> keras.Model:
    """Returns a twin of `model`, with the same weights, that predicts each image only as it is."""

    def kept(layer: keras.Layer) -> keras.Layer:
        if isinstance(layer, AddMirrorImages | AverageMirrorImages):
            return keras.layers.Identity(name=layer.name)
        return without_mirroring(layer) if _mirrors(layer) else layer

    return keras.models.clone_model(model, clone_function=kept)


def _mirrors(layer: keras.Layer) -> bool:
    return isinstance(layer, AddMirrorImages) or any(map(_mirrors, getattr(layer, "layers", ())))
