"""What the zoo asks of an encoder, and a user's own model as one."""

from __future__ import annotations

import dataclasses
import os
from typing import Any, Protocol

import keras
import numpy as np

DEEPEST = 5

Weights = str | os.PathLike[str] | None


class Encoder(Protocol):
    """A recipe for an encoder."""

    @property
    def rounds_up(self) -> bool:
        """Whether it halves an odd size upwards. If not, images are padded so that none is odd."""

    def build(self, *, in_channels: int, depth: int, weights: Weights, frozen: int) -> Any:
        """Returns what gives `depth` levels of features, the first `frozen` of them not trained.

        That is a model named `encoder`, or a function that applies layers.
        """


@dataclasses.dataclass(frozen=True)
class OwnEncoder:
    """A user's functional model, with the weights that it has."""

    model: keras.Model
    rounds_up: bool = False

    def build(self, *, in_channels: int, depth: int, weights: Weights, frozen: int) -> keras.Model:
        wanted = (None, None, None, in_channels)
        if [tuple(each.shape) for each in self.model.inputs] != [wanted]:
            raise ValueError(
                f"The encoder takes {self.model.input_shape}. Build it on "
                f"keras.Input({wanted[1:]}), or change in_channels."
            )
        encoder = keras.Model(self.model.inputs[0], self.model.outputs[:depth], name="encoder")
        side = 2 ** (depth + 1)
        levels = encoder(np.zeros((1, side, side, in_channels), "float32"))
        sizes = [tuple(level.shape[1:-1]) for level in keras.tree.flatten(levels)]
        if sizes != [(side >> level,) * 2 for level in range(1, depth + 1)]:
            raise ValueError(
                f"For an image of {side}x{side}, the encoder gives features of {sizes}. "
                f"Give it a list of {depth} outputs, at strides 2, 4, 8 and so on."
            )
        freeze_levels(encoder, frozen)
        return encoder


def freeze_levels(encoder: keras.Model, count: int) -> None:
    """Stops the training of every layer that the first `count` outputs depend on."""
    if count:
        for layer in keras.Model(encoder.inputs, encoder.outputs[:count], trainable=None).layers:
            if layer.weights:
                layer.trainable = False
