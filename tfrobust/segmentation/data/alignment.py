"""Decodes the image and the mask of a pair, each from one file or several, and lines them up."""

from __future__ import annotations

import dataclasses

import numpy as np

from tfrobust.faults import counted
from tfrobust.segmentation.data.errors import BadFileError, bad_annotation, in_file
from tfrobust.segmentation.data.formats import decode_file
from tfrobust.segmentation.data.formats.decoded_file import DecodedFile, geometry_of, oriented
from tfrobust.segmentation.data.geometry import SCANNER, Size
from tfrobust.segmentation.data.images.conversion import clean_image
from tfrobust.segmentation.data.images.resizing import is_scaled, resize_nearest
from tfrobust.segmentation.data.labels.masks import Mask
from tfrobust.segmentation.data.labels.scheme import LabelScheme
from tfrobust.segmentation.data.pairs import Pair


def decode_image(pair: Pair, max_pixels: int) -> DecodedFile:
    """Decodes the image. If its channels are separate files, they become its bands."""
    first = _zero_as_black(decode_file(pair.image, max_pixels=max_pixels, page=pair.slice))
    if not pair.channels:
        return first
    bands = [first.pixels if first.palette is None else clean_image(first).pixels]
    for path in pair.channels:
        with in_file(path):
            other = _zero_as_black(decode_file(path, max_pixels=max_pixels, page=pair.slice))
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

    `image` gives the size to draw at, for an annotation that does not state one.
    """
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
            message = f"the region is {_as_text(size_of(region))}, and the mask is {_as_text(size)}"
            raise BadFileError("size_mismatch", message, "check")
        outside = ~resize_nearest(Mask(region).foreground(), size)
    ignored = outside if mask.ignored is None else outside | mask.ignored
    return dataclasses.replace(mask, ignored=ignored)


def aligned(pair: Pair, image: DecodedFile, mask: DecodedFile) -> DecodedFile:
    """Returns the image turned upright, unless only the unturned image fits the mask.

    Raises:
        BadFileError: The image and the mask differ in their number of pages.
    """
    if image.pages != mask.pages or (image.pages > 1 and pair.slice is None):
        with in_file(pair.image if image.pages > 1 else pair.mask):
            message = f"the image has {counted(image.pages, 'page')}, and the mask {mask.pages:,}"
            raise BadFileError("multi_page", message, "check")
    own, other = ("", "") if pair.slice else (_axis_codes(image), _axis_codes(mask))
    if own and other and own != other:  # A volume is warned of once, on its first slice.
        note = f"the volume's axes point {own}, and its mask's {other}"
        image = _with_warning(image, "axes_mismatch", f"{note}; they are paired voxel by voxel")
    turned = upright(image)
    if size_of(turned) == size_of(mask) or size_of(image) != size_of(mask):
        return turned
    note = f"orientation {image.orientation} is not applied: only the unturned image fits the mask"
    return _with_warning(dataclasses.replace(image, orientation=1), "exif_orientation", note)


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


def _axis_codes(decoded: DecodedFile) -> str:
    """Returns where the axes of a volume's file point, such as `RAS`, or "" if that is unknown."""
    geometry = geometry_of(decoded)
    if geometry.crs != SCANNER or geometry.affine is None:
        return ""
    import nibabel

    affine = geometry.affine[:, [1, 2, 0, 3]]  # In the file, the slices are the third axis.
    if np.allclose(np.abs(affine), np.eye(4)):  # It was saved from a bare array.
        return ""
    return "".join(code or "?" for code in nibabel.aff2axcodes(affine))


def _with_warning(decoded: DecodedFile, code: str, message: str) -> DecodedFile:
    return dataclasses.replace(decoded, warnings=(*decoded.warnings, (code, message)))


def _as_text(size: Size) -> str:
    return f"{size[1]}x{size[0]}"
