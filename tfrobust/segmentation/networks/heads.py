"""Gets a logit for each class from a model that ends in a softmax, a sigmoid or one channel."""

from __future__ import annotations

from typing import Any

import keras
import tensorflow as tf

_OPERATIONS = {"Softmax": "softmax", "Sigmoid": "sigmoid"}
_KEEPING_VALUES = ("Identity", "Cast", "Reshape", "StridedSlice", "ResizeBilinear", "BroadcastTo")
_ACTIVATIONS = (keras.activations.softmax, keras.activations.sigmoid)


@keras.saving.register_keras_serializable("tfrobust")
class BeforeActivation(keras.layers.Wrapper):
    """Calls a layer, such as a convolution, without its activation. The layer stays as it is."""

    def call(self, inputs: Any) -> Any:
        activation, self.layer.activation = self.layer.activation, keras.activations.linear
        try:
            return self.layer(inputs)
        finally:
            self.layer.activation = activation

    def compute_output_shape(self, input_shape: Any) -> Any:
        return self.layer.compute_output_shape(input_shape)


@keras.saving.register_keras_serializable("tfrobust")
class ClassLogits(keras.layers.Layer):
    """Gives a logit for each class, and remembers what the model gave in their place.

    Args:
        activation: The `softmax` or `sigmoid` that has been taken off the model, if any.
        is_single: Whether it has one channel, which is that of the second of two classes.
    """

    def __init__(self, *, activation: str | None, is_single: bool, **layer_options: Any) -> None:
        super().__init__(**layer_options)
        self.activation, self.is_single = activation, is_single

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        return tf.pad(inputs, [[0, 0], [0, 0], [0, 0], [1, 0]]) if self.is_single else inputs

    def as_built(self, logits: tf.Tensor, *, activated: bool = True) -> tf.Tensor:
        """Returns the output of the model as its author built it, or that before its activation."""
        own = logits[..., 1:] if self.is_single else logits
        return keras.activations.get(self.activation if activated else None)(own)

    def compute_output_shape(self, input_shape: Any) -> Any:
        return (*input_shape[:3], 2 if self.is_single else input_shape[3])

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "activation": self.activation, "is_single": self.is_single}


def final_activation(model: keras.Model) -> str | None:
    """Returns `softmax` or `sigmoid` if that is what the model's one output comes from."""
    traced = tf.function(model, autograph=False).get_concrete_function(
        tf.TensorSpec(model.input.shape)
    )
    operation = traced.outputs[0].op
    while operation.type in _KEEPING_VALUES:
        operation = operation.inputs[0].op
    return _OPERATIONS.get(operation.type)


def without_activation(layer: keras.Layer) -> keras.Layer:
    """Returns a twin, with the same weights, whose outputs are taken before a softmax or sigmoid.

    A subclassed model cannot be opened, and is returned as it is.
    """
    if isinstance(layer, keras.Model):
        if isinstance(layer, keras.Sequential):
            last = [layer.layers[-1].name]
        elif isinstance(layer, keras.Function):
            last = layer.output_names
        else:
            return layer
        return keras.models.clone_model(
            layer,
            clone_function=lambda each: without_activation(each) if each.name in last else each,
        )
    is_activated = getattr(layer, "activation", None) in _ACTIVATIONS
    if isinstance(layer, keras.layers.Softmax) or (is_activated and not layer.weights):
        return keras.layers.Identity(name=layer.name)
    return BeforeActivation(layer, name=layer.name) if is_activated else layer
