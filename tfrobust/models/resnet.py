"""ResNet encoders (He et al., 2016), laid out as in timm so that its weights fit."""

from __future__ import annotations

import dataclasses
import os

import keras

from tfrobust.models.blocks import Tensor, activate, convolution, normalization, padded
from tfrobust.models.pretrained import load_timm_weights

DEEPEST = 5


@dataclasses.dataclass(frozen=True)
class _Variant:
    repository: str
    blocks: tuple[int, ...]
    bottleneck: bool


ENCODERS = {
    "resnet18": _Variant("timm/resnet18.a1_in1k", (2, 2, 2, 2), bottleneck=False),
    "resnet50": _Variant("timm/resnet50.a1_in1k", (3, 4, 6, 3), bottleneck=True),
}


def create_encoder(
    name: str, *, in_channels: int, depth: int, weights: str | os.PathLike[str] | None, frozen: int
) -> keras.Model:
    """Returns a model from images to their features at strides 2, 4, ... 2**depth.

    The first `frozen` of these levels are not trained.
    """
    variant = ENCODERS[name]
    builder = _Builder()
    images = keras.Input((None, None, in_channels))
    levels = [activate(builder.unit(images, "conv1", "bn1", 64, 7, stride=2))]
    features = keras.layers.MaxPooling2D(3, strides=2)(keras.layers.ZeroPadding2D(1)(levels[0]))
    for stage, count in enumerate(variant.blocks[: depth - 1]):
        for index in range(count):
            stride = 2 if stage and not index else 1
            width = 64 * 2**stage
            plan = [(width, 3, stride), (width, 3, 1)]
            if variant.bottleneck:
                plan = [(width, 1, 1), (width, 3, stride), (4 * width, 1, 1)]
            features = builder.block(features, f"layer{stage + 1}.{index}", plan, stride)
        levels.append(features)
    for key, layer in builder.layers.items():
        level = int(key[len("layer")]) + 1 if key.startswith("layer") else 1
        layer.trainable = level > frozen
    if weights is not None:
        load_timm_weights(builder.layers, weights, repository=variant.repository)
    return keras.Model(images, levels, name="encoder")


class _Builder:
    """Makes layers, and keeps each under the name that timm stores its weights by."""

    def __init__(self) -> None:
        self.layers: dict[str, keras.Layer] = {}

    def unit(
        self, inputs: Tensor, conv_name: str, norm_name: str, width: int, size: int, *, stride: int
    ) -> Tensor:
        self.layers[conv_name] = convolution(width, size, stride=stride)
        self.layers[norm_name] = normalization()
        return self.layers[norm_name](self.layers[conv_name](padded(inputs, size, stride)))

    def block(
        self, inputs: Tensor, name: str, plan: list[tuple[int, int, int]], stride: int
    ) -> Tensor:
        features = inputs
        for number, (width, size, step) in enumerate(plan, 1):
            features = activate(features) if number > 1 else features
            names = f"{name}.conv{number}", f"{name}.bn{number}"
            features = self.unit(features, *names, width, size, stride=step)
        if stride > 1 or inputs.shape[-1] != width:
            names = f"{name}.downsample.0", f"{name}.downsample.1"
            inputs = self.unit(inputs, *names, width, 1, stride=stride)
        return activate(keras.layers.Add()([features, inputs]))
