"""Takes a model apart at its frozen transformer, whose features then need computing only once."""

from __future__ import annotations

from typing import Any, NamedTuple

import keras

from tfrobust.segmentation.networks.layers.transformer import VisionTransformer
from tfrobust.segmentation.networks.preparation import network_of
from tfrobust.segmentation.networks.scaling import InputScaling


class Halves(NamedTuple):
    """Two models that take raw pixels, and share their weights with the whole one.

    Attributes:
        encoder: From images to features.
        decoder: From images and their features to logits.
    """

    encoder: keras.Model
    decoder: keras.Model


def halves_of(model: keras.Model) -> Halves | None:
    """Returns the halves of a run's model, if it is of the zoo and has a transformer."""
    layers = network_of(model).layers
    scaling = next((each for each in layers if isinstance(each, InputScaling)), None)
    network = next((each for each in layers if isinstance(each, keras.Function)), None)
    if scaling is None or VisionTransformer not in map(type, getattr(network, "layers", ())):
        return None
    outputs = {}

    def call(layer: keras.Layer, *args: Any, **kwargs: Any) -> Any:
        outputs[type(layer)] = layer(*args, **kwargs)
        return outputs[type(layer)]

    # Keras rewires a graph that is entered in its middle, so a copy with the same layers is cut.
    network = keras.models.clone_model(
        network, clone_function=lambda each: each, call_function=call
    )
    tokens = outputs[VisionTransformer]
    images, features = keras.Input(network.input.shape[1:]), keras.Input(tokens.shape[1:])
    scaled = InputScaling(mean=scaling.mean, std=scaling.std, dtype="float32")(images)
    first = keras.Model(network.input, tokens, trainable=None)
    second = keras.Model([network.input, tokens], network.output, trainable=None)
    return Halves(
        keras.Model(images, first(scaled), trainable=None),
        keras.Model(
            (images, features), second([scaled, features]), name=model.name, trainable=None
        ),
    )
