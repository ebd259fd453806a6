"""The feature pyramid network, with the head for segmentation of Kirillov et al. (2019)."""

from __future__ import annotations

import keras

from tfrobust.segmentation.networks.blocks import (
    Design,
    Tensor,
    classify_and_enlarge,
    convolve,
    encode_strided,
    single_block,
)
from tfrobust.segmentation.networks.layers.resampling import Upsample


def fpn(images: Tensor, design: Design) -> Tensor:
    """Returns logits from the sum of a head on each level of a pyramid, at a stride of 4."""
    levels = encode_strided(images, design)
    finest = 1 if design.depth > 2 else 0
    *skips, deepest = levels[finest:]
    pyramid = convolve(deepest, 8 * design.filters, 1)
    features = single_block(pyramid, 4 * design.filters)
    for skip in reversed(skips):
        lateral = convolve(skip, 8 * design.filters, 1)
        pyramid = keras.layers.Add()([Upsample()([pyramid, skip]), lateral])
        below = Upsample(interpolation="bilinear")([features, skip])
        features = keras.layers.Add()([below, single_block(pyramid, 4 * design.filters)])
    return classify_and_enlarge(features, design, [images, *levels[:finest]])
