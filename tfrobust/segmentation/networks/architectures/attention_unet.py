"""Attention U-Net (Oktay et al., 2018)."""

from __future__ import annotations

import keras

from tfrobust.segmentation.networks.blocks import (
    Design,
    Tensor,
    activate,
    classify,
    convolve,
    double_block,
    encode,
    join,
    normalize,
)
from tfrobust.segmentation.networks.layers.resampling import Upsample


def attention_unet(images: Tensor, design: Design) -> Tensor:
    """Returns logits from a U-Net in which the level below gates each skip connection."""
    *skips, features = encode(images, design, double_block)
    for level, skip in reversed(list(enumerate(skips))):
        width = design.width(level)
        gated = _gate(skip, features, max(width // 2, 4))
        features = double_block(join(Upsample()([features, skip]), gated), width)
    return classify(features, design)


def _gate(skip: Tensor, coarse: Tensor, width: int) -> Tensor:
    signal = Upsample()([convolve(coarse, width, 1), skip])
    mixed = activate(normalize(keras.layers.Add()([signal, convolve(skip, width, 1)])))
    attention = keras.layers.Conv2D(1, 1, activation="sigmoid")(mixed)
    return keras.layers.Multiply()([skip, attention])
