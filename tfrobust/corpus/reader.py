"""The one reader of pairs. The audit runs the same steps on summaries, so the verdicts agree."""

from __future__ import annotations

import contextlib
import dataclasses
import os
from collections.abc import Iterable, Iterator

import numpy as np

from tfrobust.corpus.decoders import decode_file
from tfrobust.corpus.decoders.raster import Raster, Refusal, oriented
from tfrobust.corpus.images import ImageFormat, Picture, as_picture, check_format, convert
from tfrobust.corpus.labels.masks import Mask
from tfrobust.corpus.labels.scheme import LabelScheme
from tfrobust.corpus.labels.to_classes import class_indices
from tfrobust.corpus.options import DEFAULT_LIMITS, PathLike, ReadLimits
from tfrobust.corpus.pairs import Pair
from tfrobust.faults import Fault, FaultError, counted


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
class LoneImage:
    """An image that has been read without a mask. `nodata` is true where it has been filled."""

    image: np.ndarray
    nodata: np.ndarray | None
    warnings: tuple[Fault, ...]


@dataclasses.dataclass(frozen=True)
class KeptMask:
    """An upright mask that has been decoded, and the stamp that its file had before that."""

    mask: Mask
    stamp: tuple[int, ...]


def file_stamp(path: str) -> tuple[int, ...]:
    """Returns what changes when a file does, or nothing if it cannot be found."""
    try:
        status = os.stat(path)
    except OSError:
        return ()
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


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
        image = decode_file(pair.image, max_pixels=limits.max_pixels, page=pair.slice)
    labels = kept.mask if kept and kept.stamp == file_stamp(pair.mask) else None
    if labels is not None:
        mask = labels.outline()
    else:
        with blame(pair, pair.mask):
            mask = decode_file(pair.mask, max_pixels=limits.max_pixels, page=pair.slice)
    image, mask = align(pair, image, mask)
    with blame(pair, pair.image):
        picture = as_picture(image)
        conversions = check_format(picture.facts, image_format)
    with blame(pair, pair.mask):
        indices, reading = class_indices(labels or Mask(mask), scheme)
        if picture.nodata is not None:
            indices[picture.nodata] = scheme.ignore_index
            if (indices == scheme.ignore_index).all():
                raise all_labels_on_nodata()
    warnings = (
        *as_warnings(pair, pair.image, [*image.warnings, *picture.warnings, *conversions]),
        *as_warnings(pair, pair.mask, [*mask.warnings, *reading.warnings]),
    )
    return Sample(convert(picture, image_format), indices, warnings)


def read_image(
    path: PathLike, image_format: ImageFormat, limits: ReadLimits = DEFAULT_LIMITS
) -> LoneImage:
    """Reads an image to predict on, upright.

    Raises:
        FaultError: The image cannot be used.
    """
    alone = Pair("", str(path), "")
    with blame(alone, alone.image):
        raster = decode_file(alone.image, max_pixels=limits.max_pixels)
        picture = lone_picture(raster)
        notes = [*picture.warnings, *check_format(picture.facts, image_format)]
    warnings = as_warnings(alone, alone.image, notes)
    return LoneImage(convert(picture, image_format), picture.nodata, tuple(warnings))


def lone_picture(raster: Raster) -> Picture:
    """Returns the picture of an image that has no mask, with all its warnings."""
    if raster.pages > 1:
        raise Refusal("multi_page", f"the file has {raster.pages} pages and no mask stack", "check")
    raster = upright(raster)
    picture = as_picture(raster)
    return dataclasses.replace(picture, warnings=raster.warnings + picture.warnings)


def align(pair: Pair, image: Raster, mask: Raster) -> tuple[Raster, Raster]:
    """Turns both as their EXIF data says, and checks that they have the same pages and size."""
    if image.pages != mask.pages or (image.pages > 1 and pair.slice is None):
        with blame(pair, pair.image if image.pages > 1 else pair.mask):
            message = f"the image has {counted(image.pages, 'page')}, and the mask {mask.pages:,}"
            raise Refusal("multi_page", message, "check")
    turned, mask = upright(image), upright(mask)
    height, width = size = mask.pixels.shape[:2]
    if turned.pixels.shape[:2] == size:
        return turned, mask
    if image.pixels.shape[:2] == size:
        note = f"orientation {image.orientation} is not applied: only the unturned image fits"
        notes = (*image.warnings, ("exif_orientation", f"{note} the mask"))
        return dataclasses.replace(image, orientation=1, warnings=notes), mask
    rows, columns = turned.pixels.shape[:2]
    hint = "; width and height are swapped" if (rows, columns) == (width, height) else ""
    message = f"the mask is {width}x{height}, and its image is {columns}x{rows}{hint}"
    raise FaultError(fault_of(pair, pair.mask, Refusal("size_mismatch", message, "check")))


def upright(raster: Raster) -> Raster:
    """Applies the EXIF orientation."""
    if raster.orientation == 1:
        return raster
    note = ("exif_orientation", f"orientation {raster.orientation} is applied")
    pixels = oriented(raster.pixels, raster.orientation)
    return dataclasses.replace(
        raster, pixels=pixels, orientation=1, warnings=(*raster.warnings, note)
    )


def all_labels_on_nodata() -> Refusal:
    """Returns the refusal of a pair whose every pixel is ignored in one file or the other."""
    return Refusal("no_valid_pixels", "every labelled pixel is nodata in the image", "check")


@contextlib.contextmanager
def blame(pair: Pair, path: str) -> Iterator[None]:
    """Turns a refusal into a `FaultError` that names the file, its partner and the slice."""
    try:
        yield
    except Refusal as refusal:
        raise FaultError(fault_of(pair, path, refusal)) from None


def fault_of(pair: Pair, path: str, refusal: Refusal) -> Fault:
    """Returns the record of a refusal of one file of a pair."""
    fault = Fault(code=refusal.code, stage=refusal.stage, path=path, message=refusal.message)
    return fault.of(pair.id)


def as_warnings(pair: Pair, path: str, notes: Iterable[tuple[str, str]]) -> list[Fault]:
    """Returns the records of the warnings about one file of a pair."""
    faults = []
    for code, message in notes:
        decoding = code in ("wrong_extension", "jpeg_padding", "exif_orientation")
        fault = fault_of(pair, path, Refusal(code, message, "decode" if decoding else "check"))
        faults.append(dataclasses.replace(fault, severity="warning"))
    return faults
