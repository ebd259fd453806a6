"""U-Net (Ronneberger et al., 2015), with batch normalisation."""

from __future__ import annotations

from tfrobust.segmentation.networks.blocks import (
    Block,
    Design,
    Tensor,
    classify,
    double_block,
    encode,
    join,
)
from tfrobust.segmentation.networks.layers.resampling import Upsample


def unet(images: Tensor, design: Design, block: Block = double_block) -> Tensor:
    """Returns logits from a decoder that joins each level to the one below it."""
    *skips, features = encode(images, design, block)
    for level, skip in reversed(list(enumerate(skips))):
        features = block(join(Upsample()([features, skip]), skip), design.width(level))
    return classify(features, design)
