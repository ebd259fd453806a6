"""UNet 3+ (Huang et al., 2020), without deep supervision."""

from __future__ import annotations

from tfrobust.segmentation.networks.blocks import (
    Design,
    Tensor,
    classify,
    double_block,
    encode,
    enlarge,
    join,
    single_block,
)
from tfrobust.segmentation.networks.layers.resampling import MaxPool


def unet_3_plus(images: Tensor, design: Design) -> Tensor:
    """Returns logits from a decoder in which each level sees every other, finer and coarser."""
    levels = encode(images, design, double_block)
    pooled = [[levels[0]]]  # For each level, the encoder's levels down to it, at its size.
    for features in levels[1:-1]:
        pooled.append([*(MaxPool(2, padding="same")(each) for each in pooled[-1]), features])
    decoded = {design.depth: levels[-1]}
    for level in reversed(range(design.depth)):
        parts = [single_block(each, design.filters) for each in pooled[level]]
        for below, features in decoded.items():
            parts.append(enlarge(single_block(features, design.filters), levels[level:below]))
        decoded[level] = single_block(join(*parts), design.filters * len(parts))
    return classify(decoded[0], design)
