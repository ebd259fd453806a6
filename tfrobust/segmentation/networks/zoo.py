"""The architectures, by name."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

import keras

from tfrobust.segmentation.networks.architectures.attention_unet import attention_unet
from tfrobust.segmentation.networks.architectures.deeplab_v3_plus import deeplab_v3_plus
from tfrobust.segmentation.networks.architectures.fpn import fpn
from tfrobust.segmentation.networks.architectures.light_unet import light_unet
from tfrobust.segmentation.networks.architectures.linknet import linknet
from tfrobust.segmentation.networks.architectures.resunet import resunet
from tfrobust.segmentation.networks.architectures.unet import unet
from tfrobust.segmentation.networks.architectures.unet_3_plus import unet_3_plus
from tfrobust.segmentation.networks.architectures.unet_3d import unet_3d
from tfrobust.segmentation.networks.architectures.unet_plus_plus import unet_plus_plus
from tfrobust.segmentation.networks.blocks import Design, Tensor
from tfrobust.segmentation.networks.encoders import DEEPEST, ENCODERS, Encoder, OwnEncoder
from tfrobust.segmentation.networks.encoders.dinov2 import Dinov2
from tfrobust.segmentation.networks.encoders.pretrained import IMAGENET
from tfrobust.segmentation.networks.layers.resampling import PadToMultiple, Trim

_ARCHITECTURES: dict[str, Callable[[Tensor, Design], Tensor]] = {
    "unet": unet,
    "resunet": resunet,
    "attention_unet": attention_unet,
    "unet_plus_plus": unet_plus_plus,
    "light_unet": light_unet,
    "linknet": linknet,
    "fpn": fpn,
    "deeplab_v3_plus": deeplab_v3_plus,
    "unet_3_plus": unet_3_plus,
}


def list_models() -> list[str]:
    """Returns the names that `create_model` takes."""
    return list(_ARCHITECTURES)


def create_model(
    name: str,
    *,
    num_classes: int,
    in_channels: int = 3,
    encoder: str | keras.Model | None = None,
    encoder_weights: str | os.PathLike[str] | None = IMAGENET,
    frozen_levels: int = 0,
    filters: int = 16,
    depth: int | None = None,
    dropout: float = 0.1,
    dims: int = 2,
    flat_levels: int = 0,
) -> keras.Model:
    """Builds a model from NHWC float images of any height and width to logits of that size.

    ```python
    model = create_model("unet", num_classes=2, in_channels=1)
    ```

    Args:
        name: One of `list_models()`.
        num_classes: How many logits each pixel gets.
        in_channels: How many bands an image has.
        encoder: A name such as `resnet18` or `mobilenet_v2`, in place of the architecture's own
            encoder, or your own functional model whose outputs are features at strides 2, 4, 8
            and so on. It becomes the layer `encoder`. Pretrained weights expect inputs of mean 0
            and deviation 1.
        encoder_weights: `imagenet` to download a named encoder's weights, the path of that file,
            or `None` for random weights.
        frozen_levels: How many of the encoder's first levels keep their weights. The first two
            are the most general, and the dearest to train.
        filters: The width of the first level. It doubles at each level below.
        depth: How many times the image is halved: by default 4, or an encoder's every level.
        dropout: The rate of dropout at the deepest level.
        dims: With 3, `unet` takes volumes of (batch, slices, height, width, channels).
        flat_levels: How many of its first levels keep within each slice, where slices are thick.
    """
    if dims != 2 and (dims, name, encoder) != (3, "unet", None):
        raise ValueError(f"dims is {dims}. Give 2, or 3 for the model unet with no encoder.")
    if name not in _ARCHITECTURES:
        raise ValueError(f"There is no model {name!r}. Choose from {', '.join(_ARCHITECTURES)}.")
    recipe, levels = (None, 4) if encoder is None else _recipe_of(encoder)
    depth = levels if depth is None else depth
    counts = {"num_classes": num_classes, "in_channels": in_channels, "filters": filters}
    for option, count in {**counts, "depth": depth}.items():
        if count < 1:
            raise ValueError(f"{option} is {count}. Give 1 or more.")
    if isinstance(recipe, Dinov2) and depth != levels:
        raise ValueError(f"depth is {depth}. With {encoder}, give {levels}.")
    if recipe and not 2 <= depth <= levels:
        raise ValueError(f"depth is {depth}. With an encoder, give 2 to {levels}.")
    if not 0 <= frozen_levels <= (depth if recipe else 0):
        raise ValueError(
            f"frozen_levels is {frozen_levels}. Name an encoder, and give 0 to {depth}."
        )
    if not 0 <= dropout < 1:
        raise ValueError(f"dropout is {dropout}. Give a rate from 0 up to, but not, 1.")
    if keras.config.image_data_format() != "channels_last":
        raise ValueError(
            'The models take NHWC images. Call keras.config.set_image_data_format("channels_last").'
        )
    backbone: Any = recipe and recipe.build(
        in_channels=int(in_channels), depth=depth, weights=encoder_weights, frozen=frozen_levels
    )
    design = Design(
        num_classes=int(num_classes),
        filters=filters,
        depth=depth,
        dropout=dropout,
        encoder=backbone,
        flat_levels=flat_levels,
    )
    images = keras.Input((*[None] * dims, int(in_channels)), name="image")
    if dims == 3:
        return keras.Model(images, unet_3d(images, design), name=name)
    if recipe is None or recipe.rounds_up:
        return keras.Model(images, _ARCHITECTURES[name](images, design), name=name)
    logits = _ARCHITECTURES[name](PadToMultiple(2**depth)(images), design)
    return keras.Model(images, Trim(dtype="float32", autocast=False)([logits, images]), name=name)


def _recipe_of(encoder: str | keras.Model) -> tuple[Encoder, int]:
    """Returns what builds an encoder, and how many levels it has."""
    if isinstance(encoder, keras.Function) and len(encoder.outputs) > 1:
        return OwnEncoder(encoder), len(encoder.outputs)
    if not isinstance(encoder, str):
        raise ValueError(
            "Your own encoder must be a functional model with two or more outputs: "
            "keras.Model(images, [features at stride 2, at stride 4, ...])."
        )
    if encoder not in ENCODERS:
        raise ValueError(f"There is no encoder {encoder!r}. Choose from {', '.join(ENCODERS)}.")
    return ENCODERS[encoder], 4 if isinstance(ENCODERS[encoder], Dinov2) else DEEPEST
