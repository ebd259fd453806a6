"""A U-Net for the CPU, which does no work at full resolution."""

from __future__ import annotations

import keras

from tfrobust.segmentation.networks.blocks import (
    Design,
    Tensor,
    activate,
    classify_and_enlarge,
    convolve,
    encode_strided,
    normalize,
    single_block,
)
from tfrobust.segmentation.networks.layers.resampling import Upsample


def light_unet(images: Tensor, design: Design) -> Tensor:
    """Returns logits from a narrow decoder that adds its skips and stops at half resolution."""
    *skips, features = encode_strided(images, design)
    for index, skip in reversed(list(enumerate(skips))):
        width = design.width(index)
        below = Upsample()([convolve(features, width, 1), skip])
        merged = keras.layers.Add()([below, convolve(skip, width, 1)])
        features = single_block(activate(normalize(merged)), width)
    return classify_and_enlarge(features, design, [images])
