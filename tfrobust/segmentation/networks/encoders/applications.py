"""Encoders from `keras.applications`, each behind the scaling that it was trained with."""

from __future__ import annotations

import dataclasses
import os
import warnings
from collections.abc import Callable

import keras
import numpy as np
from keras import applications

from tfrobust.segmentation.networks.blocks import MOMENTUM, Tensor
from tfrobust.segmentation.networks.encoders.interface import Weights, freeze_levels
from tfrobust.segmentation.networks.encoders.pretrained import IMAGENET, for_channels

_IMAGENET_MEAN = np.array([123.675, 116.28, 103.53])
_IMAGENET_STD = np.array([58.395, 57.12, 57.375])


@dataclasses.dataclass(frozen=True)
class Application:
    """One network of `keras.applications`.

    Attributes:
        network: Its constructor.
        preprocess: Its `preprocess_input`.
        levels: For strides 2 to 16, the layer whose output is that level, or `<` and the layer
            whose input is. Where it has no such level, `None` stands for the pooled image.
    """

    network: Callable[..., keras.Model]
    preprocess: Callable[[np.ndarray], np.ndarray]
    levels: tuple[str | None, ...]
    rounds_up: bool = False

    def build(self, *, in_channels: int, depth: int, weights: Weights, frozen: int) -> keras.Model:
        whole = self._loaded(weights)
        for layer in whole.layers:
            if isinstance(layer, keras.layers.BatchNormalization):
                layer.momentum = MOMENTUM
        names = [name for name in self.levels[:depth] if name]
        sides = (("input" if name[0] == "<" else "output", name.lstrip("<")) for name in names)
        outputs = [getattr(whole.get_layer(name), side) for side, name in sides]
        outputs += [whole.output] * (depth > len(self.levels))
        missing = depth - len(outputs)
        trunk = keras.Model(whole.input, outputs, name=whole.name)
        freeze_levels(trunk, max(frozen - missing, 0))
        images = keras.Input((None, None, in_channels))
        pooled = [keras.layers.AveragePooling2D(2 << level)(images) for level in range(missing)]
        levels = keras.tree.flatten(trunk(self._scaled(images)))
        return keras.Model(images, [*pooled, *levels], name="encoder")

    def _loaded(self, weights: Weights) -> keras.Model:
        source = weights and os.path.expanduser(weights)
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "`input_shape` is undefined")
                return self.network(include_top=False, weights=source, input_shape=(None, None, 3))
        except Exception as error:  # Keras reports a failed download as a bare `Exception`.
            if source is None:
                raise
            verb = "download" if source == IMAGENET else "read"
            raise ValueError(
                f"Cannot {verb} the weights {source} of {self.network.__name__} "
                f"({str(error).splitlines()[0][:200]}). Give the path of Keras's file without the "
                "top as encoder_weights, or train without pretrained weights."
            ) from error

    def _scaled(self, images: Tensor) -> Tensor:
        """Takes standardised bands to the three colours that the network was trained on.

        `preprocess` scales and shifts each colour, and may reorder them, so four pixels show all
        that it does. Bands that are neither grey nor RGB get a mix that is trained.
        """
        pixels = _IMAGENET_MEAN + np.vstack([np.zeros(3), np.diag(_IMAGENET_STD)])
        [[[offset, *moved]]] = np.asarray(self.preprocess(pixels[None, None]))
        slopes, bands = np.array(moved) - offset, images.shape[-1]
        mix = keras.layers.Conv2D(3, 1, use_bias=False, trainable=bands not in (1, 3))
        colours = mix(images)
        mix.set_weights([for_channels((slopes / slopes.sum(0))[None, None], bands)])
        return keras.layers.Rescaling(slopes.sum(0).tolist(), offset.tolist())(colours)


APPLICATIONS = {
    "mobilenet_v2": Application(
        applications.MobileNetV2,
        applications.mobilenet_v2.preprocess_input,
        tuple(f"block_{block}_expand_relu" for block in (1, 3, 6, 13)),
    ),
    "efficientnet_v2_b0": Application(
        applications.EfficientNetV2B0,
        applications.efficientnet_v2.preprocess_input,
        tuple(f"<block{block}a_expand_conv" for block in (2, 3, 4, 6)),
    ),
    "convnext_tiny": Application(
        applications.ConvNeXtTiny,
        applications.convnext.preprocess_input,
        (None, *(f"<convnext_tiny_downsampling_block_{block}" for block in range(3))),
    ),
    "densenet121": Application(
        applications.DenseNet121,
        applications.densenet.preprocess_input,
        ("conv1_relu", "pool2_relu", "pool3_relu", "pool4_relu"),
    ),
    "vgg16": Application(
        applications.VGG16,
        applications.vgg16.preprocess_input,
        ("block2_conv2", "block3_conv3", "block4_conv3", "block5_conv3"),
    ),
}
