"""LinkNet (Chaurasia and Culurciello, 2017)."""

from __future__ import annotations

import keras

from tfrobust.segmentation.networks.blocks import (
    Design,
    Tensor,
    classify,
    double_block,
    encode,
    single_block,
)
from tfrobust.segmentation.networks.layers.resampling import Upsample


def linknet(images: Tensor, design: Design) -> Tensor:
    """Returns logits from a decoder that enlarges through a bottleneck, and adds each skip."""
    *skips, features = encode(images, design, double_block)
    for skip in reversed(skips):
        narrow = max(features.shape[-1] // 4, design.filters)
        features = single_block(Upsample()([single_block(features, narrow, 1), skip]), narrow)
        features = keras.layers.Add()([single_block(features, skip.shape[-1], 1), skip])
    return classify(single_block(features, design.filters), design)
