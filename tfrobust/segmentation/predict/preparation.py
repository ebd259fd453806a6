"""Does to an array what training did to its files.

`networks/preparation.py` does the same inside a saved model, which is given float32 alone.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from tfrobust.faults import Fault, FaultError, UsageError
from tfrobust.segmentation.data.errors import BadFileError
from tfrobust.segmentation.data.formats.decoded_file import DecodedFile
from tfrobust.segmentation.data.geometry import Size
from tfrobust.segmentation.data.images.conversion import (
    CleanImage,
    ImageFormat,
    check_format,
    clean_image,
    convert,
)
from tfrobust.segmentation.data.images.resizing import resize_smoothly, resized_size
from tfrobust.segmentation.data.images.volume_scaling import moments, pooled

if TYPE_CHECKING:
    import keras

_WHITES = (255, 4095, 65535)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Preparation:
    """How images reached a network in training. By default, they were left as they are.

    Attributes:
        depth: The type of the training images, if they were read from files.
        full_scale: Their value of white.
        per_volume: Whether each volume was brought to a mean of 0 and a deviation of 1.
        resize: The height and width that images were given.
        resize_from: The size for which `resize` holds. Other sizes change by the same factor.
        spacing: The millimetres between the slices, rows and columns that a 3D network was given.
        task: What the network's outputs mean.
    """

    depth: str | None = None
    full_scale: float = 255.0
    per_volume: bool = False
    resize: Size | None = None
    resize_from: Size | None = None
    spacing: tuple[float, ...] | None = None
    task: str = "semantic"

    @classmethod
    def of(cls, form: ImageFormat) -> Preparation:
        """Returns the preparation of files that are read in `form`, at their own size."""
        return cls(depth=form.dtype, full_scale=form.full_scale, per_volume=form.per_volume)

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Preparation:
        """Reads the fields from JSON values."""
        spacing = stored.get("spacing") and tuple(stored["spacing"])
        return cls(**{**stored, "spacing": spacing}).resizing(
            stored["resize"], stored["resize_from"]
        )

    def resizing(
        self, resize: Sequence[int] | None, resize_from: Sequence[int] | None = None
    ) -> Preparation:
        """Returns a copy with these sizes."""
        if not resize:
            return dataclasses.replace(self, resize=None, resize_from=None)
        return dataclasses.replace(
            self, resize=_size(resize), resize_from=_size(resize_from) if resize_from else None
        )

    def around(self, model: keras.Model) -> keras.Model:
        """Returns `model`'s network with these steps around it, in place of any that it had."""
        from tfrobust.segmentation.networks.preparation import network_of, with_preparation

        return with_preparation(network_of(model), **dataclasses.asdict(self))

    def resized(self, image: np.ndarray) -> np.ndarray:
        """Returns an image at the scale of training."""
        size = resized_size(image.shape[:2], self.resize, self.resize_from)
        return resize_smoothly(image, size, rounded=False)

    def converted(self, batch: np.ndarray, channels: int) -> Iterator[np.ndarray]:
        """Yields each image of an (N, H, W, C) batch as the reader would give its file.

        Raises:
            UsageError: If what the values mean cannot be known.
            FaultError: If an image cannot be converted.
        """
        if self.depth is None:
            yield from batch
            return
        form = ImageFormat(
            channels=channels,
            dtype=self.depth,
            full_scale=self.full_scale,
            per_volume=self.per_volume,
        )
        try:
            if self.per_volume:
                yield from _standardised(batch, form)
            else:
                yield from (_in_range(_picture(image, channels), form) for image in batch)
        except BadFileError as bad_file:
            fault = Fault(code=bad_file.code, stage="check", message=bad_file.message)
            raise FaultError(fault) from None


def _size(sides: Sequence[int]) -> Size:
    height, width = sides
    return int(height), int(width)


def _picture(image: np.ndarray, channels: int) -> CleanImage:
    if image.dtype == bool:
        image = image * np.uint8(255)
    if np.ma.is_masked(image):
        image = np.ma.filled(image.astype(np.float32), np.nan)
    has_alpha = image.shape[2] in (2, 4) and channels in (1, 3)
    native = np.asarray(image, image.dtype.newbyteorder("="))
    picture = clean_image(DecodedFile(pixels=native, alpha=has_alpha, alpha_may_be_data=has_alpha))
    if not {picture.facts.channels, channels} <= {1, 3} and image.shape[2] != channels:
        raise UsageError(
            f"The model takes images of shape (height, width, {channels}), or a batch of them, "
            f"and got {image.shape}. If a band is opacity, drop it."
        )
    return picture


def _standardised(volume: np.ndarray, form: ImageFormat) -> Iterator[np.ndarray]:
    if len(volume) == 1:
        raise UsageError(
            "This model scales each volume by its own intensities, which one slice does not tell. "
            "Give the whole volume, as (slices, height, width, channels), or its file."
        )
    has_values = np.isfinite(volume).all(axis=-1).any(axis=(1, 2))
    measured = volume if has_values.all() or not has_values.any() else volume[has_values]
    mean, std = pooled([moments(_picture(each, form.channels), form) for each in measured])
    for image, is_measured in zip(volume, has_values, strict=True):
        pixels = np.broadcast_to(mean, (*image.shape[:2], form.channels))
        if is_measured:
            pixels = convert(_picture(image, form.channels), form)
        yield ((pixels - mean) / std).astype(np.float32)


def _in_range(picture: CleanImage, form: ImageFormat) -> np.ndarray:
    """The type of 8-bit and 16-bit pixels tells their range. That of any other array does not."""
    if picture.facts.dtype != "float32":
        check_format(picture.facts, form)
        return convert(picture, form)
    pixels = convert(picture, ImageFormat(channels=form.channels))
    factor = _depth_factor(picture, form)
    return pixels if factor == 1 else pixels * np.float32(factor)


def _depth_factor(picture: CleanImage, form: ImageFormat) -> float:
    """Tells an image from 0 to 1 by its fractions: a dark one that was cast to float has none."""
    lowest, peak = picture.facts.lowest, picture.facts.highest
    if form.dtype != "float32" and -lowest > max(peak, 0) / 2:
        raise UsageError(
            f"The image has values from {lowest:g} to {peak:g}, and the model was trained on "
            f"0 to {form.full_scale:g}. Give it raw pixel values: its scaling is inside it."
        )
    may_be_fractions = form.dtype != "float32" and peak <= 1
    may_be_deeper = (form.dtype == "uint8" or form.full_scale == 1) and peak > 2 * form.full_scale
    if not (may_be_fractions or may_be_deeper):
        return 1.0
    values = picture.pixels if picture.nodata is None else picture.pixels[~picture.nodata]
    if (values != np.floor(values)).any():
        return form.full_scale if may_be_fractions else 1.0
    white = next((each for each in _WHITES if peak <= each), _WHITES[-1])
    return form.full_scale / white if may_be_deeper else 1.0
