"""The architectures, by name."""

from __future__ import annotations

import os
from collections.abc import Callable

import keras

from tfrobust.models.blocks import Design, Tensor
from tfrobust.models.decoders.attention_unet import attention_unet
from tfrobust.models.decoders.light_unet import light_unet
from tfrobust.models.decoders.resunet import resunet
from tfrobust.models.decoders.unet import unet
from tfrobust.models.decoders.unet_plus_plus import unet_plus_plus
from tfrobust.models.encoders.pretrained import IMAGENET
from tfrobust.models.encoders.resnet import DEEPEST, ENCODERS, create_encoder

_ARCHITECTURES: dict[str, Callable[[Tensor, Design], Tensor]] = {
    "unet": unet,
    "resunet": resunet,
    "attention_unet": attention_unet,
    "unet_plus_plus": unet_plus_plus,
    "light_unet": light_unet,
}


def list_models() -> list[str]:
    """Returns the names that `create_model` takes."""
    return list(_ARCHITECTURES)


def create_model(
    name: str,
    *,
    num_classes: int,
    in_channels: int = 3,
    encoder: str | None = None,
    encoder_weights: str | os.PathLike[str] | None = IMAGENET,
    frozen_levels: int = 0,
    filters: int = 16,
    depth: int | None = None,
    dropout: float = 0.1,
) -> keras.Model:
    """Builds a model from NHWC float images of any height and width to logits of that size.

    ```python
    model = create_model("unet", num_classes=2, in_channels=1)
    ```

    Args:
        name: One of `list_models()`.
        num_classes: How many logits each pixel gets.
        in_channels: How many bands an image has.
        encoder: `resnet18` or `resnet50`, in place of the architecture's own encoder. It is the
            layer named `encoder`. Pretrained weights expect inputs of mean 0 and deviation 1.
        encoder_weights: `imagenet` for timm's weights from the Hugging Face Hub, the path of
            such a `.safetensors` file, or `None` for random weights.
        frozen_levels: How many of the encoder's first levels keep their weights. The first two
            are the most general, and the dearest to train.
        filters: The width of the first level. It doubles at each level below.
        depth: How many times the image is halved: by default 4, or 5 with an encoder.
        dropout: The rate of dropout at the deepest level.
    """
    if name not in _ARCHITECTURES:
        raise ValueError(f"There is no model {name!r}. Choose from {', '.join(_ARCHITECTURES)}.")
    if encoder is not None and encoder not in ENCODERS:
        raise ValueError(f"There is no encoder {encoder!r}. Choose from {', '.join(ENCODERS)}.")
    if depth is None:
        depth = 4 if encoder is None else DEEPEST
    counts = {"num_classes": num_classes, "in_channels": in_channels, "filters": filters}
    for option, count in {**counts, "depth": depth}.items():
        if count < 1:
            raise ValueError(f"{option} is {count}. Give 1 or more.")
    if encoder is not None and not 2 <= depth <= DEEPEST:
        raise ValueError(f"depth is {depth}. With an encoder, give 2 to {DEEPEST}.")
    if not 0 <= frozen_levels <= (depth if encoder else 0):
        raise ValueError(
            f"frozen_levels is {frozen_levels}. Name an encoder, and give 0 to {depth}."
        )
    if not 0 <= dropout < 1:
        raise ValueError(f"dropout is {dropout}. Give a rate from 0 up to, but not, 1.")
    if keras.config.image_data_format() != "channels_last":
        raise ValueError(
            'The models take NHWC images. Call keras.config.set_image_data_format("channels_last").'
        )
    backbone = None
    if encoder is not None:
        backbone = create_encoder(
            encoder,
            in_channels=int(in_channels),
            depth=depth,
            weights=encoder_weights,
            frozen=frozen_levels,
        )
    design = Design(
        num_classes=int(num_classes),
        filters=filters,
        depth=depth,
        dropout=dropout,
        encoder=backbone,
    )
    images = keras.Input((None, None, int(in_channels)), name="image")
    return keras.Model(images, _ARCHITECTURES[name](images, design), name=name)
