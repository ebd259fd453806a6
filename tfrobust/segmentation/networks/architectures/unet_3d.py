"""A 3D U-Net (Cicek et al., 2016), which halves by strided convolutions and adds its skips."""

from __future__ import annotations

import keras

from tfrobust.segmentation.networks.blocks import Design, Tensor, activate, normalize
from tfrobust.segmentation.networks.layers.volumes import StackedConv3D, Upsample3D


def unet_3d(volumes: Tensor, design: Design) -> Tensor:
    """Returns logits. The first `design.flat_levels` levels keep within each slice."""

    def block(features: Tensor, level: int, *, halves: bool = False) -> Tensor:
        size = (1 if level < design.flat_levels else 3, 3, 3)
        strides = (1 if level <= design.flat_levels else 2, 2, 2) if halves else 1
        layer = StackedConv3D(design.width(level), size, strides, use_bias=False)
        return activate(normalize(layer(features)))

    levels = [block(volumes, 0)]
    for level in range(1, design.depth + 1):
        levels.append(block(block(levels[-1], level, halves=True), level))
    features = keras.layers.Dropout(design.dropout)(levels.pop())
    for level, skip in reversed(list(enumerate(levels))):
        narrow = StackedConv3D(design.width(level), 1, use_bias=False)(features)
        below = Upsample3D(slices=level >= design.flat_levels)([narrow, skip])
        features = block(keras.layers.Add()([below, skip]), level)
        features = block(features, level) if level else features
    return StackedConv3D(design.num_classes, 1, dtype="float32", name="logits")(features)
