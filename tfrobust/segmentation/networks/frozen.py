"""Takes a model apart at its frozen transformer, whose features then need computing only once."""

from __future__ import annotations

from typing import NamedTuple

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
    frozen = [
        each for each in getattr(network, "layers", ()) if isinstance(each, VisionTransformer)
    ]
    if scaling is None or network is None or not frozen:
        return None
    tokens = frozen[0].output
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
