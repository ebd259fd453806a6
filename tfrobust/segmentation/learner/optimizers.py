"""The configured optimizer, and the learning rate of each part of the model."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import keras
from keras.optimizers.schedules import LearningRateSchedule

from tfrobust.core.training import keras_private
from tfrobust.segmentation.learner.config import LearnerConfig
from tfrobust.segmentation.networks.encoders.dinov2 import DINOV2

_KEEPING = 1 / 3  # For weights that are worth keeping.
# Adam moves a weight by about the learning rate in a step. At that pace the few weights of the
# last layer take thousands of steps to give a rare class a logit that can win. So its rate is
# multiplied by the number of classes, up to this. With two classes, more only adds noise.
_FASTEST_CLASSIFIER = 10


def peak_rate(config: LearnerConfig, *, is_trained: bool) -> float:
    """Returns the learning rate after warm-up."""
    rate = 0.05 if config.optimizer == "sgd" else 0.003
    keeps = is_trained or config.initial_weights
    return config.learning_rate or round(rate * _KEEPING if keeps else rate, 4)


def build_optimizer(
    config: LearnerConfig, rate: float | LearningRateSchedule, fresh: keras.Model | None
) -> keras.optimizers.Optimizer:
    """Returns the configured optimizer. Biases and normalisation are spared its weight decay.

    Args:
        config: The settings.
        rate: The learning rate.
        fresh: The model, if it is of the zoo and has not been trained. Its pretrained encoder
            then learns more slowly than `rate`, and under Adam its classifier learns faster.
    """
    optimizer: _Paced
    if config.optimizer == "sgd":
        optimizer = SGD(rate, 0.9, True, weight_decay=config.weight_decay)
    else:
        optimizer = AdamW(rate, weight_decay=config.weight_decay)
    optimizer.exclude_from_weight_decay(var_names=["bias", "beta", "gamma"])
    if fresh is not None:
        network = next(layer for layer in fresh.layers if isinstance(layer, keras.Model))
        if config.encoder not in (None, *DINOV2) and config.encoder_weights != "none":
            optimizer.scale_rate(network.get_layer("encoder").trainable_variables, _KEEPING)
        if config.optimizer == "adamw":
            factor = min(network.output.shape[-1], _FASTEST_CLASSIFIER)
            optimizer.scale_rate(network.get_layer("logits").trainable_variables, factor)
    return optimizer


class _Paced(keras.optimizers.Optimizer):
    """Gives some variables a multiple of the learning rate."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._factor_by_id: dict[int, float] = {}
        self._factors: tuple[float, ...] = ()

    def scale_rate(self, variables: Sequence[keras.Variable], factor: float) -> None:
        """Multiplies the rate of `variables` by `factor`. Call it before `build`."""
        self._factor_by_id.update(dict.fromkeys(map(id, variables), factor))

    def build(self, variables: Sequence[keras.Variable]) -> None:
        super().build(variables)
        self._factors = tuple(self._factor_by_id.get(id(each), 1.0) for each in variables)

    def update_step(self, gradient: Any, variable: Any, learning_rate: Any) -> None:
        factor = self._factors[keras_private.variable_index(self, variable)]
        super().update_step(gradient, variable, learning_rate * factor)


@keras.saving.register_keras_serializable("tfrobust")
class AdamW(_Paced, keras.optimizers.AdamW):
    """Keras's AdamW, with `scale_rate`."""


@keras.saving.register_keras_serializable("tfrobust")
class SGD(_Paced, keras.optimizers.SGD):
    """Keras's SGD, with `scale_rate`."""
