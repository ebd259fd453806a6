"""The one reader of pairs. The audit runs the same steps on summaries, so the verdicts agree."""

from __future__ import annotations

import contextlib
import dataclasses
import os
from collections.abc import Iterable, Iterator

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
from tfrobust.segmentation.data.formats.decoded_file import DecodedFile
from tfrobust.segmentation.data.formats.registry import is_volume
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
from tfrobust.segmentation.data.options import DEFAULT_LIMITS, PathLike, ReadLimits
from tfrobust.segmentation.data.pairs import Pair

_USUAL_IN_A_VOLUME = ("empty_mask", "constant_image")


@dataclasses.dataclass(frozen=True)
class Sample:
    """A pair that has been read.

    Attributes:
        image: Height x width x channels, in the data set's depth.
        mask: Height x width class indices. Ignored and nodata pixels hold `scheme.ignore_index`.
        warnings: What was odd about the files.
    """

    image: np.ndarray
    mask: np.ndarray
    warnings: tuple[Fault, ...]


@dataclasses.dataclass(frozen=True)
class UnlabelledImage:
    """An image that has been read without a mask. `nodata` is true where it has been filled."""

    image: np.ndarray
    nodata: np.ndarray | None
    warnings: tuple[Fault, ...]


@dataclasses.dataclass(frozen=True)
class KeptMask:
    """An upright mask that has been decoded, and the stamp that its file had before that."""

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

    `kept` spares decoding the mask, unless its file has changed since.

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
        picture = clean_image(image)
        conversions = check_format(picture.facts, image_format)
        pixels = pixels_of(pair, picture, image_format, limits.max_pixels)
    with blame(pair, pair.mask):
        indices, reading = class_indices(labels or Mask(mask), scheme)
        indices = resize_nearest(indices, size_of(image))
        if picture.nodata is not None:
            indices[picture.nodata] = scheme.ignore_index
            if (indices == scheme.ignore_index).all():
                raise all_labels_on_nodata()
    warnings = (
        *as_warnings(pair, pair.image, [*image.warnings, *picture.warnings, *conversions]),
        *as_warnings(pair, pair.mask, [*mask.warnings, *reading.warnings]),
    )
    return Sample(pixels, indices, warnings)


def read_image(
    path: PathLike, image_format: ImageFormat, limits: ReadLimits = DEFAULT_LIMITS
) -> UnlabelledImage:
    """Reads an image to predict on, upright.

    Raises:
        FaultError: The image cannot be used.
    """
    return read_unlabelled(Pair("", str(path), ""), image_format, limits)


def read_unlabelled(pair: Pair, image_format: ImageFormat, limits: ReadLimits) -> UnlabelledImage:
    """Does what `read_image` does, also for a slice and for channels in files of their own."""
    with blame(pair, pair.image):
        picture = clean_unlabelled_image(pair, decode_image(pair, limits.max_pixels))
        notes = [*picture.warnings, *check_format(picture.facts, image_format)]
        pixels = pixels_of(pair, picture, image_format, limits.max_pixels)
    return UnlabelledImage(pixels, picture.nodata, tuple(as_warnings(pair, pair.image, notes)))


def clean_unlabelled_image(pair: Pair, decoded: DecodedFile) -> CleanImage:
    """Returns the picture of an image that has no mask, with all its warnings."""
    if decoded.pages > 1 and pair.slice is None:
        raise BadFileError(
            "multi_page", f"the file has {decoded.pages} pages and no mask stack", "check"
        )
    decoded = upright(decoded)
    picture = clean_image(decoded)
    return dataclasses.replace(picture, warnings=decoded.warnings + picture.warnings)


def all_labels_on_nodata() -> BadFileError:
    """Returns the refusal of a pair whose every pixel is ignored in one file or the other."""
    return BadFileError("no_valid_pixels", "every labelled pixel is nodata in the image", "check")


@contextlib.contextmanager
def blame(pair: Pair, path: str) -> Iterator[None]:
    """Turns a refusal into a `FaultError` that names the file, its partner and the slice."""
    try:
        yield
    except BadFileError as bad_file:
        raise FaultError(fault_of(pair, path, bad_file)) from None


def fault_of(pair: Pair, path: str, bad_file: BadFileError) -> Fault:
    """Returns the record of a refusal of one file of a pair."""
    fault = bad_file.as_fault(path)
    item = pair.slice if fault.item is None else fault.item
    message = fault.message
    if pair.record is not None and fault.path == pair.mask:
        item, message = pair.record, f"{os.path.basename(pair.image)}: {message}"
    related = tuple(each for each in dict.fromkeys(pair.id.files) if each != fault.path)
    return dataclasses.replace(fault, item=item, related=related, message=message)


def as_warnings(pair: Pair, path: str, notes: Iterable[tuple[str, str]]) -> list[Fault]:
    """Returns the records of the warnings about one file of a pair."""
    faults = []
    for code, message in notes:
        if code in _USUAL_IN_A_VOLUME and is_volume(pair.image):
            continue
        decoding = code in ("wrong_extension", "jpeg_padding", "exif_orientation")
        fault = fault_of(pair, path, BadFileError(code, message, "decode" if decoding else "check"))
        faults.append(dataclasses.replace(fault, severity="warning"))
    return faults
