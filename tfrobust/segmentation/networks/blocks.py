"""The pieces that the architectures share."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import keras

from tfrobust.segmentation.networks.layers.convolution import FastConv2D
from tfrobust.segmentation.networks.layers.normalization import FusedBatchNormalization
from tfrobust.segmentation.networks.layers.resampling import MaxPool, Upsample

Tensor: TypeAlias = keras.KerasTensor
Block = Callable[[Tensor, int], Tensor]

# Runs may last only a few hundred steps. Under Keras's default of 0.99 the moving statistics
# would lag far behind the weights, and validation would score a model that never existed.
MOMENTUM = 0.9


@dataclasses.dataclass(frozen=True, kw_only=True)
class Design:
    """What every architecture is built from. Level `n` has the image's size halved `n` times."""

    num_classes: int
    filters: int
    depth: int
    dropout: float
    encoder: Callable[[Tensor], Sequence[Tensor]] | None
    flat_levels: int = 0

    def width(self, level: int) -> int:
        """Returns the number of filters at `level`."""
        return self.filters * 2**level


def convolve(
    inputs: Tensor, width: int, size: int = 3, *, stride: int = 1, name: str | None = None
) -> Tensor:
    """Applies a convolution. It has no bias, since normalisation follows."""
    if stride > 1 and size > 1:  # "same" pads a strided one alike on all sides only for odd sizes.
        inputs = keras.layers.ZeroPadding2D(size // 2)(inputs)
    padding = "same" if stride == 1 else "valid"
    return FastConv2D(width, size, stride, padding, use_bias=False, name=name)(inputs)


def normalize(inputs: Tensor, *, name: str | None = None) -> Tensor:
    """Applies batch normalisation."""
    return FusedBatchNormalization(momentum=MOMENTUM, epsilon=1e-5, name=name)(inputs)


def activate(inputs: Tensor) -> Tensor:
    """Applies ReLU."""
    return keras.layers.ReLU()(inputs)


def single_block(inputs: Tensor, width: int, size: int = 3, *, stride: int = 1) -> Tensor:
    """Applies convolution, batch normalisation and ReLU."""
    return activate(normalize(convolve(inputs, width, size, stride=stride)))


def double_block(inputs: Tensor, width: int) -> Tensor:
    """Applies `single_block` twice."""
    return single_block(single_block(inputs, width), width)


def join(*parts: Tensor) -> Tensor:
    """Concatenates channels."""
    return keras.layers.Concatenate()(list(parts))


def encode(images: Tensor, design: Design, block: Block) -> list[Tensor]:
    """Returns the features of levels 0 to `design.depth`, with dropout on the last."""
    if design.encoder is not None:
        levels = [single_block(images, design.filters), *design.encoder(images)]
    else:
        levels = [block(images, design.filters)]
        for level in range(1, design.depth + 1):
            levels.append(block(MaxPool(2, padding="same")(levels[-1]), design.width(level)))
    return [*levels[:-1], keras.layers.Dropout(design.dropout)(levels[-1])]


def encode_strided(images: Tensor, design: Design) -> list[Tensor]:
    """Returns the features of levels 1 to `design.depth`, with dropout on the last."""
    if design.encoder is not None:
        levels = list(design.encoder(images))
    else:
        levels = [images]
        for width in map(design.width, range(design.depth)):
            levels.append(single_block(single_block(levels[-1], width, stride=2), width))
        del levels[0]
    return [*levels[:-1], keras.layers.Dropout(design.dropout)(levels[-1])]


def enlarge(features: Tensor, through: Sequence[Tensor], **layer_options: Any) -> Tensor:
    """Doubles `features` bilinearly to the size of each of `through`, from last to first."""
    for like in reversed(through):
        features = Upsample(interpolation="bilinear", **layer_options)([features, like])
    return features


def classify_and_enlarge(features: Tensor, design: Design, through: Sequence[Tensor]) -> Tensor:
    """Returns float32 logits at the size of the first of `through`."""
    return enlarge(classify(features, design), through, dtype="float32", autocast=False)


def classify(features: Tensor, design: Design) -> Tensor:
    """Returns a logit for each class, in float32 even under mixed precision."""
    return keras.layers.Conv2D(design.num_classes, 1, dtype="float32", name="logits")(features)
