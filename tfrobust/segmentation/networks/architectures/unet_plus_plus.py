"""UNet++ (Zhou et al., 2018)."""

from __future__ import annotations

from tfrobust.segmentation.networks.blocks import (
    Design,
    Tensor,
    classify,
    double_block,
    encode,
    join,
)
from tfrobust.segmentation.networks.layers.resampling import Upsample


def unet_plus_plus(images: Tensor, design: Design) -> Tensor:
    """Returns logits from nested decoders: each node sees all earlier nodes of its level."""
    rows = [[features] for features in encode(images, design, double_block)]
    for column in range(design.depth):
        for level in range(design.depth - column):
            below = Upsample()([rows[level + 1][column], rows[level][0]])
            rows[level].append(double_block(join(below, *rows[level]), design.width(level)))
    return classify(rows[0][-1], design)
