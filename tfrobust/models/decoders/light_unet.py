"""A U-Net for the CPU, which does no work at full resolution."""

from __future__ import annotations

import keras

from tfrobust.models.blocks import (
    Design,
    Tensor,
    activate,
    classify,
    convolve,
    normalize,
    single_block,
)
from tfrobust.models.layers.resampling import Upsample


def light_unet(images: Tensor, design: Design) -> Tensor:
    """Returns logits from a narrow decoder that adds its skips and stops at half resolution."""
    levels = _encode(images, design) if design.encoder is None else design.encoder(images)
    *skips, features = levels
    features = keras.layers.Dropout(design.dropout)(features)
    for index, skip in reversed(list(enumerate(skips))):
        width = design.width(index)
        below = Upsample()([convolve(features, width, 1), skip])
        merged = keras.layers.Add()([below, convolve(skip, width, 1)])
        features = single_block(activate(normalize(merged)), width)
    enlarge = Upsample(interpolation="bilinear", dtype="float32", autocast=False)
    return enlarge([classify(features, design), images])


def _encode(features: Tensor, design: Design) -> list[Tensor]:
    levels = []
    for index in range(design.depth):
        width = design.width(index)
        features = single_block(single_block(features, width, stride=2), width)
        levels.append(features)
    return levels
