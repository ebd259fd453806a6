"""A U-Net of residual blocks."""

from __future__ import annotations

import keras

from tfrobust.segmentation.networks.architectures.unet import unet
from tfrobust.segmentation.networks.blocks import (
    Design,
    Tensor,
    activate,
    convolve,
    normalize,
    single_block,
)


def resunet(images: Tensor, design: Design) -> Tensor:
    """Returns logits from a U-Net in which a shortcut goes round each block."""
    return unet(images, design, _residual_block)


def _residual_block(inputs: Tensor, width: int) -> Tensor:
    residual = normalize(convolve(single_block(inputs, width), width))
    return activate(keras.layers.Add()([residual, normalize(convolve(inputs, width, 1))]))
