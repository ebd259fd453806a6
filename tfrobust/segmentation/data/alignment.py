"""Decodes the image and the mask of a pair, each from one file or several, and lines them up."""

from __future__ import annotations

import dataclasses
import functools
import threading

import numpy as np

from tfrobust.faults import counted
from tfrobust.segmentation.data.errors import BadFileError, bad_annotation, in_file
from tfrobust.segmentation.data.files import file_stamp
from tfrobust.segmentation.data.formats import decode_file
from tfrobust.segmentation.data.formats.decoded_file import (
    DecodedFile,
    cropped,
    geometry_of,
    oriented,
)
from tfrobust.segmentation.data.formats.stacks import View
from tfrobust.segmentation.data.geometry import Geometry, Size
from tfrobust.segmentation.data.images.conversion import clean_image
from tfrobust.segmentation.data.images.resizing import is_scaled, resize_nearest
from tfrobust.segmentation.data.labels.bands import drawn_from_bands
from tfrobust.segmentation.data.labels.masks import Mask
from tfrobust.segmentation.data.labels.scheme import LabelScheme
from tfrobust.segmentation.data.pairs import Drawing, Pair

_MOST_OFFSET = 0.75  # In pixels. Tools differ by half a pixel on where a grid begins.


def decode_image(pair: Pair, max_pixels: int) -> DecodedFile:
    """Decodes the image. If its channels are separate files, they become its bands."""
    if pair.block:
        return _block_of(pair, 0, max_pixels)
    decode = functools.partial(
        decode_file, max_pixels=max_pixels, page=pair.slice, view=View(pair.turns[0])
    )
    first = _zero_as_black(decode(pair.image))
    if not pair.channels:
        return first
    bands = [first.pixels if first.palette is None else clean_image(first).pixels]
    for path in pair.channels:
        with in_file(path):
            other = _zero_as_black(decode(path))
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
    """Decodes the mask or draws the annotation, and marks pixels outside `pair.region` as ignored.

    `image` gives the grid to draw on, for an annotation that does not state one.
    """
    if pair.block:
        return _block_of(pair, 1, max_pixels)
    view = View(pair.turns[1], as_labels=True)
    decode = functools.partial(decode_file, max_pixels=max_pixels, view=view)
    if pair.annotation is None:
        mask = drawn_from_bands(upright(decode(pair.mask, page=pair.slice)), max_pixels)
    else:
        grid = geometry_of(upright(image)) if image and pair.annotation.needs_image else None
        mask = pair.annotation.draw(Drawing(grid, max_pixels, pair.slice, view.turn))
    if pair.region is None:
        return mask
    with in_file(pair.region):
        region = decode(pair.region)
        if region.pages > 1:
            region = decode(pair.region, page=pair.slice)
        region, size = upright(region), size_of(mask)
        if not is_scaled(size_of(region), size, max(size) / max(size_of(region))):
            message = f"the region is {_as_text(size_of(region))}, and the mask is {_as_text(size)}"
            raise BadFileError("size_mismatch", message, "check")
        outside = ~resize_nearest(Mask(region).foreground(), size)
    ignored = outside if mask.ignored is None else outside | mask.ignored
    return dataclasses.replace(mask, ignored=ignored)


def aligned(pair: Pair, image: DecodedFile, mask: DecodedFile) -> DecodedFile:
    """Returns the image turned upright, unless only the unturned image fits the mask.

    Raises:
        BadFileError: The image and the mask differ in their number of pages, or on the map.
    """
    if image.pages != mask.pages or (image.pages > 1 and pair.slice is None):
        with in_file(pair.image if image.pages > 1 else pair.mask):
            message = f"the image has {counted(image.pages, 'page')}, and the mask {mask.pages:,}"
            raise BadFileError("multi_page", message, "check")
    turned = upright(image)
    _check_ground(geometry_of(turned), geometry_of(mask))
    if size_of(turned) == size_of(mask) or size_of(image) != size_of(mask):
        return turned
    note = f"orientation {image.orientation} is not applied: only the unturned image fits the mask"
    return _with_warning(dataclasses.replace(image, orientation=1), "exif_orientation", note)


def _check_ground(image: Geometry, mask: Geometry) -> None:
    """Sizes that do not fit are left to `check_sizes`. A mask at the origin has lost its place."""
    scale = max(image.size) / max(mask.size)
    if not (image.is_on_map and mask.is_on_map and is_scaled(mask.size, image.size, scale)):
        return
    assert mask.affine is not None
    has_place = mask.crs is not None or np.abs(mask.affine[:2, -1]).max() > 1
    if has_place and (offset := image.offset_of(mask)) > _MOST_OFFSET * max(scale, 1):
        message = f"the mask lies {offset:,.0f} pixels from its image on the map"
        if image.crs != mask.crs:
            message = f"the mask is in {mask.crs or 'a CRS of its own'}, and its image is not"
        raise BadFileError("misaligned", message, "check")


def _block_of(pair: Pair, side: int, max_pixels: int) -> DecodedFile:
    """Returns a block of the image (side 0) or of the mask (side 1)."""
    assert pair.block is not None
    scene = dataclasses.replace(pair, name="", split="train", block=None)
    with _SCENE_LOCK:
        whole = _scene(scene, tuple(map(file_stamp, scene.files)), max_pixels)[side]
    return cropped(whole, *pair.block.box(size_of(whole)))


_SCENE_LOCK = threading.Lock()


@functools.lru_cache(maxsize=1)
def _scene(pair: Pair, _stamps: object, max_pixels: int) -> tuple[DecodedFile, DecodedFile]:
    """Decodes a scene once for all its blocks. `_stamps` renews it when a file changes."""
    with in_file(pair.image):
        image = decode_image(pair, max_pixels)
    with in_file(pair.mask):
        mask = decode_mask(pair, max_pixels, image)
        return aligned(pair, image, mask), mask


def check_sizes(pair: Pair, image: Size, mask: Size, scheme: LabelScheme) -> None:
    """Raises `BadFileError` unless the mask has its image's size, or the set's `mask_scale`."""
    if image == mask or (scheme.mask_scale and is_scaled(mask, image, scheme.mask_scale)):
        return
    hint = "; width and height are swapped" if image == mask[::-1] else ""
    sizes = f"{_as_text(mask)}, and its image is {_as_text(image)}{hint}"
    if pair.annotation is not None and not pair.annotation.files:
        raise bad_annotation(f"the annotation gives the size {sizes}")
    raise BadFileError("size_mismatch", f"the mask is {sizes}", "check")


def upright(decoded: DecodedFile) -> DecodedFile:
    """Applies the EXIF orientation, with a warning if that changes anything."""
    if decoded.orientation == 1:
        return decoded
    note = f"orientation {decoded.orientation} is applied"
    return _with_warning(oriented(decoded), "exif_orientation", note)


def size_of(decoded: DecodedFile) -> Size:
    """Returns the height and the width."""
    return decoded.pixels.shape[0], decoded.pixels.shape[1]


def _zero_as_black(image: DecodedFile) -> DecodedFile:
    """Inverts a grey image that shows 0 as white, so that higher values are brighter."""
    if image.inverted_from is None:
        return image
    pixels = image.pixels.dtype.type(image.inverted_from) - image.pixels
    if image.alpha:
        pixels[..., -1] = image.pixels[..., -1]
    nodata = None if image.nodata is None else image.inverted_from - image.nodata
    return dataclasses.replace(image, pixels=pixels, nodata=nodata, inverted_from=None)


def _with_warning(decoded: DecodedFile, code: str, message: str) -> DecodedFile:
    return dataclasses.replace(decoded, warnings=(*decoded.warnings, (code, message)))


def _as_text(size: Size) -> str:
    return f"{size[1]}x{size[0]}"
