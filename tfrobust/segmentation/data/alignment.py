"""The two rasters of a pair, from however many files each is made."""

from __future__ import annotations

import dataclasses

import numpy as np

from tfrobust.faults import counted
from tfrobust.segmentation.data.errors import BadFileError, bad_annotation, in_file
from tfrobust.segmentation.data.formats import decode_file
from tfrobust.segmentation.data.formats.decoded_file import DecodedFile, oriented
from tfrobust.segmentation.data.images.conversion import clean_image
from tfrobust.segmentation.data.images.resizing import Size, is_scaled, resize_nearest
from tfrobust.segmentation.data.labels.masks import Mask
from tfrobust.segmentation.data.labels.scheme import LabelScheme
from tfrobust.segmentation.data.pairs import Pair


def decode_image(pair: Pair, max_pixels: int) -> DecodedFile:
    """Decodes the image, with the files of its further channels as bands."""
    first = decode_file(pair.image, max_pixels=max_pixels, page=pair.slice)
    if not pair.channels:
        return first
    bands = [first.pixels if first.palette is None else clean_image(first).pixels]
    for path in pair.channels:
        with in_file(path):
            other = decode_file(path, max_pixels=max_pixels, page=pair.slice)
            if (size_of(other), other.pages) != (size_of(first), first.pages):
                raise BadFileError(
                    "size_mismatch", "this channel differs in size from the first", "check"
                )
            bands.append(other.pixels if other.palette is None else clean_image(other).pixels)
    pixels = np.concatenate(bands, axis=-1)
    return dataclasses.replace(
        first, pixels=pixels, palette=None, alpha=False, alpha_may_be_data=False
    )


def decode_mask(pair: Pair, max_pixels: int, image: DecodedFile | None = None) -> DecodedFile:
    """Decodes or draws the labels, upright. An annotation may need the `image` for its size."""
    if pair.annotation is None:
        mask = upright(decode_file(pair.mask, max_pixels=max_pixels, page=pair.slice))
    else:
        size = size_of(upright(image)) if image and pair.annotation.needs_image else None
        mask = pair.annotation.draw(size, max_pixels, pair.slice)
    if pair.region is None:
        return mask
    with in_file(pair.region):
        region = decode_file(pair.region, max_pixels=max_pixels)
        if region.pages > 1:
            region = decode_file(pair.region, max_pixels=max_pixels, page=pair.slice)
        region, size = upright(region), size_of(mask)
        if not is_scaled(size_of(region), size, max(size) / max(size_of(region))):
            message = f"the region is {_shown(size_of(region))}, and the mask is {_shown(size)}"
            raise BadFileError("size_mismatch", message, "check")
        outside = ~resize_nearest(Mask(region).foreground(), size)
    ignored = outside if mask.ignored is None else outside | mask.ignored
    return dataclasses.replace(mask, ignored=ignored)


def aligned(pair: Pair, image: DecodedFile, mask: DecodedFile) -> DecodedFile:
    """Returns the image turned as its EXIF data says, if it has the pages of its mask."""
    if image.pages != mask.pages or (image.pages > 1 and pair.slice is None):
        with in_file(pair.image if image.pages > 1 else pair.mask):
            message = f"the image has {counted(image.pages, 'page')}, and the mask {mask.pages:,}"
            raise BadFileError("multi_page", message, "check")
    if image.axes and mask.axes and image.axes != mask.axes and not pair.slice:
        note = f"the volume's axes point {image.axes}, and its mask's {mask.axes}"
        image = _noted(image, "axes_mismatch", f"{note}; they are paired voxel by voxel")
    turned = upright(image)
    if size_of(turned) == size_of(mask) or size_of(image) != size_of(mask):
        return turned
    note = f"orientation {image.orientation} is not applied: only the unturned image fits the mask"
    return _noted(dataclasses.replace(image, orientation=1), "exif_orientation", note)


def check_sizes(pair: Pair, image: Size, mask: Size, scheme: LabelScheme) -> None:
    """Refuses a mask that has neither the size of its image nor the scale of the data set."""
    if image == mask or (scheme.mask_scale and is_scaled(mask, image, scheme.mask_scale)):
        return
    hint = "; width and height are swapped" if image == mask[::-1] else ""
    sizes = f"{_shown(mask)}, and its image is {_shown(image)}{hint}"
    if pair.annotation is not None and not pair.annotation.files:
        raise bad_annotation(f"the annotation gives the size {sizes}")
    raise BadFileError("size_mismatch", f"the mask is {sizes}", "check")


def upright(decoded: DecodedFile) -> DecodedFile:
    """Applies the EXIF orientation."""
    if decoded.orientation == 1:
        return decoded
    pixels = oriented(decoded.pixels, decoded.orientation)
    note = f"orientation {decoded.orientation} is applied"
    return _noted(
        dataclasses.replace(decoded, pixels=pixels, orientation=1), "exif_orientation", note
    )


def size_of(decoded: DecodedFile) -> Size:
    """Returns the height and the width."""
    return decoded.pixels.shape[0], decoded.pixels.shape[1]


def _noted(decoded: DecodedFile, code: str, message: str) -> DecodedFile:
    return dataclasses.replace(decoded, warnings=(*decoded.warnings, (code, message)))


def _shown(size: Size) -> str:
    return f"{size[1]}x{size[0]}"
