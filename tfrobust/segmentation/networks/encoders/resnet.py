"""ResNet encoders (He et al., 2016), laid out and named as in timm so that its weights fit."""

from __future__ import annotations

import dataclasses

import keras

from tfrobust.segmentation.networks.blocks import Tensor, activate, convolve, normalize
from tfrobust.segmentation.networks.encoders.interface import Weights, freeze_levels
from tfrobust.segmentation.networks.encoders.pretrained import load_timm_weights


@dataclasses.dataclass(frozen=True)
class ResNet:
    """One depth of ResNet, and the repository of its weights."""

    repository: str
    blocks: tuple[int, ...]
    bottleneck: bool
    rounds_up: bool = True

    def build(self, *, in_channels: int, depth: int, weights: Weights, frozen: int) -> keras.Model:
        images = keras.Input((None, None, in_channels))
        levels = [activate(normalize(convolve(images, 64, 7, stride=2, name="conv1"), name="bn1"))]
        features = keras.layers.MaxPooling2D(3, 2)(keras.layers.ZeroPadding2D(1)(levels[0]))
        for stage, count in enumerate(self.blocks[: depth - 1]):
            for index in range(count):
                stride = 2 if stage and not index else 1
                width = 64 * 2**stage
                plan = [(width, 3, stride), (width, 3, 1)]
                if self.bottleneck:
                    plan = [(width, 1, 1), (width, 3, stride), (4 * width, 1, 1)]
                features = _block(features, f"layer{stage + 1}.{index}", plan, stride)
            levels.append(features)
        model = keras.Model(images, levels, name="encoder")
        freeze_levels(model, frozen)
        if weights is not None:
            weighted = [layer for layer in model.layers if layer.weights]
            load_timm_weights(weighted, weights, repository=self.repository)
        return model


RESNETS = {
    "resnet18": ResNet("timm/resnet18.a1_in1k", (2, 2, 2, 2), bottleneck=False),
    "resnet50": ResNet("timm/resnet50.a1_in1k", (3, 4, 6, 3), bottleneck=True),
}


def _block(inputs: Tensor, name: str, plan: list[tuple[int, int, int]], stride: int) -> Tensor:
    features = inputs
    for number, (width, size, step) in enumerate(plan, 1):
        features = activate(features) if number > 1 else features
        features = convolve(features, width, size, stride=step, name=f"{name}.conv{number}")
        features = normalize(features, name=f"{name}.bn{number}")
    if stride > 1 or inputs.shape[-1] != width:
        inputs = convolve(inputs, width, 1, stride=stride, name=f"{name}.downsample.0")
        inputs = normalize(inputs, name=f"{name}.downsample.1")
    return activate(keras.layers.Add()([features, inputs]))
