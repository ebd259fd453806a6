"""DeepLabV3+ (Chen et al., 2018). The encoder is not dilated: `depth=4` gives its stride of 16."""

from __future__ import annotations

import keras

from tfrobust.segmentation.networks.blocks import (
    Design,
    Tensor,
    activate,
    classify_and_enlarge,
    convolve,
    double_block,
    encode_strided,
    enlarge,
    join,
    normalize,
    single_block,
)

_RATES_AT_STRIDE_16 = (6, 12, 18)


def deeplab_v3_plus(images: Tensor, design: Design) -> Tensor:
    """Returns logits from context at several scales, joined to the features at a stride of 4."""
    levels = encode_strided(images, design)
    finest = 1 if design.depth > 2 else 0
    context = enlarge(_spatial_pyramid(levels[-1], design), levels[finest:-1])
    detail = single_block(levels[finest], 2 * design.filters, 1)
    features = double_block(join(context, detail), 4 * design.filters)
    return classify_and_enlarge(features, design, [images, *levels[:finest]])


def _spatial_pyramid(features: Tensor, design: Design) -> Tensor:
    width = 8 * design.filters
    branches = [single_block(features, width, 1)]
    for rate in _RATES_AT_STRIDE_16:
        dilation = max(rate >> max(design.depth - 4, 0), 1)
        dilated = keras.layers.Conv2D(width, 3, 1, "same", dilation_rate=dilation, use_bias=False)
        branches.append(activate(normalize(dilated(features))))
    # The image's mean is one pixel, which is too few to normalise. Adding it is joining it.
    mean = keras.layers.GlobalAveragePooling2D(keepdims=True)(features)
    whole = convolve(keras.layers.Conv2D(width, 1, activation="relu")(mean), width, 1)
    return activate(normalize(keras.layers.Add()([convolve(join(*branches), width, 1), whole])))
