"""Reads an image with its mask for training, or an image alone for prediction.

The audit calls the same checks, so it accepts and rejects the same files as training does.
"""

from __future__ import annotations

import contextlib
import dataclasses
import os
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from tfrobust.faults import Fault, FaultError
from tfrobust.segmentation.data.alignment import (
    aligned,
    check_sizes,
    decode_image,
    decode_mask,
    size_of,
    upright,
)
from tfrobust.segmentation.data.errors import BadFileError
from tfrobust.segmentation.data.files import file_stamp
from tfrobust.segmentation.data.formats.decoded_file import DecodedFile, geometry_of
from tfrobust.segmentation.data.formats.registry import is_volume
from tfrobust.segmentation.data.geometry import Geometry
from tfrobust.segmentation.data.images.conversion import (
    CleanImage,
    ImageFormat,
    check_format,
    clean_image,
)
from tfrobust.segmentation.data.images.resizing import resize_nearest
from tfrobust.segmentation.data.images.volume_scaling import pixels_of
from tfrobust.segmentation.data.labels.masks import Mask
from tfrobust.segmentation.data.labels.scheme import LabelScheme
from tfrobust.segmentation.data.labels.to_classes import class_indices
from tfrobust.segmentation.data.options import DEFAULT_LIMITS, ReadLimits
from tfrobust.segmentation.data.pairs import Pair

_USUAL_IN_A_PART = ("empty_mask", "constant_image")


@dataclasses.dataclass(frozen=True)
class Sample:
    """A pair that has been read.

    Attributes:
        image: Height x width x channels, in the data set's depth.
        mask: Height x width class indices. Ignored and nodata pixels hold `scheme.ignore_index`.
        warnings: Problems with the files that did not make them unusable.
        geometry: Where the image's pixels lie.
        stored: The labels as the file has them, from which a task takes overlaps and objects.
    """

    image: np.ndarray
    mask: np.ndarray
    warnings: tuple[Fault, ...]
    geometry: Geometry
    stored: Mask | None = None


@dataclasses.dataclass(frozen=True)
class UnlabelledImage:
    """Like `Sample`, without a mask. `nodata` is true where a pixel had no measurement."""

    image: np.ndarray
    nodata: np.ndarray | None
    warnings: tuple[Fault, ...]
    geometry: Geometry


@dataclasses.dataclass(frozen=True)
class KeptMask:
    """A mask that the survey has already decoded, with the `file_stamp` of its file then."""

    mask: Mask
    stamp: tuple[int, ...]


def read_pair(
    pair: Pair,
    scheme: LabelScheme,
    image_format: ImageFormat,
    limits: ReadLimits = DEFAULT_LIMITS,
    kept: KeptMask | None = None,
) -> Sample:
    """Reads an image and its mask. Safe to call from many threads.

    If `kept` is given, the mask is not decoded again, unless its file has changed since.

    Raises:
        FaultError: The pair cannot be used.
    """
    with blame(pair, pair.image):
        image = decode_image(pair, limits.max_pixels)
    with blame(pair, pair.mask):
        labels = kept.mask if kept and kept.stamp == file_stamp(pair.mask) else None
        mask = labels.outline() if labels else decode_mask(pair, limits.max_pixels, image)
        image = aligned(pair, image, mask)
        check_sizes(pair, size_of(image), size_of(mask), scheme)
    with blame(pair, pair.image):
        clean = clean_image(image)
        conversions = check_format(clean.facts, image_format)
        pixels = pixels_of(pair, clean, image_format, limits.max_pixels)
    with blame(pair, pair.mask):
        labels = labels or Mask(mask)
        indices, reading = class_indices(labels, scheme)
        indices = resize_nearest(indices, size_of(image))
        if clean.nodata is not None:
            indices[clean.nodata] = scheme.ignore_index
            if (indices == scheme.ignore_index).all():
                raise all_labels_on_nodata()
    warnings = (
        *as_warnings(pair, pair.image, [*image.warnings, *clean.warnings, *conversions]),
        *as_warnings(pair, pair.mask, [*mask.warnings, *reading.warnings]),
    )
    return Sample(
        pixels, indices, warnings, geometry_of(image), None if reading.thresholded else labels
    )


def read_unlabelled(pair: Pair, image_format: ImageFormat, limits: ReadLimits) -> UnlabelledImage:
    """Reads an image or a slice to predict on, upright. Raises `FaultError` if it is unusable."""
    with blame(pair, pair.image):
        decoded = upright(decode_image(pair, limits.max_pixels))
        clean, geometry = clean_unlabelled_image(pair, decoded), geometry_of(decoded)
        del decoded  # A large scene need not be in memory in a third form.
        notes = [*clean.warnings, *check_format(clean.facts, image_format)]
        pixels = pixels_of(pair, clean, image_format, limits.max_pixels)
    warnings = tuple(as_warnings(pair, pair.image, notes))
    return UnlabelledImage(pixels, clean.nodata, warnings, geometry)


def read_volume(
    slices: Sequence[Pair], image_format: ImageFormat, limits: ReadLimits
) -> UnlabelledImage:
    """Reads all the slices of an image, as slices x height x width x channels."""
    first = read_unlabelled(slices[0], image_format, limits)
    volume, nodata = np.empty((len(slices), *first.image.shape), first.image.dtype), None
    warnings: list[Fault] = []
    for index, pair in enumerate(slices):
        each = read_unlabelled(pair, image_format, limits) if index else first
        if each.image.shape != first.image.shape:
            with blame(pair, pair.image):
                raise BadFileError(
                    "size_mismatch", "this page differs in size from the first", "check"
                )
        volume[index] = each.image
        warnings += each.warnings
        if each.nodata is not None:
            nodata = np.zeros(volume.shape[:3], bool) if nodata is None else nodata
            nodata[index] = each.nodata
    return UnlabelledImage(volume, nodata, tuple(warnings), first.geometry)


def clean_unlabelled_image(pair: Pair, decoded: DecodedFile) -> CleanImage:
    """Turns and cleans an image that has no mask. The result has the decoder's warnings too."""
    if decoded.pages > 1 and pair.slice is None:
        raise BadFileError(
            "multi_page", f"the file has {decoded.pages} pages and no mask stack", "check"
        )
    decoded = upright(decoded)
    clean = clean_image(decoded)
    return dataclasses.replace(clean, warnings=decoded.warnings + clean.warnings)


def all_labels_on_nodata() -> BadFileError:
    """Returns the error for a pair in which each pixel is ignored by the mask, or is nodata."""
    return BadFileError("no_valid_pixels", "every labelled pixel is nodata in the image", "check")


@contextlib.contextmanager
def blame(pair: Pair, path: str) -> Iterator[None]:
    """Turns a `BadFileError` into a `FaultError` that names the file, its partner and the slice."""
    try:
        yield
    except BadFileError as bad_file:
        raise FaultError(fault_of(pair, path, bad_file)) from None


def fault_of(pair: Pair, path: str, bad_file: BadFileError) -> Fault:
    """Returns the `Fault` to log for an error in `path`, which is one of the pair's files."""
    fault = bad_file.as_fault(path)
    item = pair.id.item if fault.item is None else fault.item
    message = fault.message
    if pair.record is not None and fault.path == pair.mask:
        item, message = pair.record, f"{os.path.basename(pair.image)}: {message}"
    related = tuple(each for each in dict.fromkeys(pair.id.files) if each != fault.path)
    return dataclasses.replace(fault, item=item, related=related, message=message)


def as_warnings(pair: Pair, path: str, notes: Iterable[tuple[str, str]]) -> list[Fault]:
    """Returns a `Fault` of severity `warning` for each code and message about `path`."""
    faults = []
    for code, message in notes:
        if code in _USUAL_IN_A_PART and (pair.block or is_volume(pair.image)):
            continue
        decoding = code in ("wrong_extension", "jpeg_padding", "exif_orientation")
        fault = fault_of(pair, path, BadFileError(code, message, "decode" if decoding else "check"))
        faults.append(dataclasses.replace(fault, severity="warning"))
    return faults
