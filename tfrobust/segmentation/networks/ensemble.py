"""One model that averages the probabilities of several."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

_LEAST_PROBABILITY = 1e-30


@keras.saving.register_keras_serializable("tfrobust")
class AverageProbabilities(keras.layers.Layer):
    """Gives the logits of the mean probability, under a `softmax` or a `sigmoid`."""

    def __init__(self, *, activation: str, **layer_options: Any) -> None:
        super().__init__(**layer_options)
        self.activation = activation

    def call(self, inputs: Sequence[tf.Tensor]) -> tf.Tensor:
        def log_of_mean(sign: float) -> tf.Tensor:
            chances = [keras.activations.get(self.activation)(sign * each) for each in inputs]
            return tf.math.log(sum(chances) / len(chances) + _LEAST_PROBABILITY)

        return log_of_mean(1) if self.activation == "softmax" else log_of_mean(1) - log_of_mean(-1)

    def compute_output_shape(self, input_shape: Any) -> Any:
        return input_shape[0]

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "activation": self.activation}


def ensemble(models: Sequence[keras.Model], activation: str) -> keras.Model:
    """Returns the average of models that take the same input. They are renamed, to differ."""
    images = keras.Input(models[0].input.shape[1:], name="image")
    for number, model in enumerate(models, 1):
        model.name = f"fold_{number}"
    average = AverageProbabilities(activation=activation, dtype="float32", name="logits")
    return keras.Model(images, average([model(images) for model in models]), name="ensemble")
