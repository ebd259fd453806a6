"""What every decoder returns, and the helpers that decoders share."""

from __future__ import annotations

import contextlib
import dataclasses
import warnings
from typing import NamedTuple

import numpy as np

from tfrobust.segmentation.data.errors import BadFileError
from tfrobust.segmentation.data.geometry import Geometry

_BANDS_ALLOWED_AT_FULL_SIZE = 16

warnings.filterwarnings("ignore", module="PIL.TiffImagePlugin")  # Its remarks on damaged EXIF.


class Region(NamedTuple):
    """One shape of an annotation.

    Attributes:
        name: Its class, or `None` if its pixels are ignored.
        box: The rows and columns around it.
        inside: Which pixels of the box it covers.
        is_object: Whether it is one object, and not all there is of its class.
    """

    name: str | None
    box: tuple[slice, slice]
    inside: np.ndarray
    is_object: bool


@dataclasses.dataclass(frozen=True, kw_only=True)
class DecodedFile:
    """The pixels of an image, or of one page of a stack, and what its header says about them.

    Attributes:
        pixels: Height x width x bands, at the file's own depth, before any EXIF rotation.
        palette: The RGB colours that `pixels` index, if they do.
        alpha: Whether the last band is opacity.
        alpha_may_be_data: Whether that band may be a measurement that was tagged as opacity.
        one_bit: Whether the file has two levels, which are given as 0 and 255.
        inverted_from: For a grey file that shows 0 as white, the number from which each value is
            subtracted to give its brightness. Images are converted, and masks keep their values.
        lossy: Whether the compression changes values.
        orientation: The EXIF orientation, from 1 to 8.
        nodata: The value that the file declares as "not measured".
        pages: How many pages the file has.
        warnings: The code and message of each problem that did not harm the pixels.
        geometry: Where the pixels lie, if the format can say. `geometry_of` always gives one.
        legend: The class name of each value, where the pixels were drawn from an annotation.
        regions: The shapes that were drawn, the largest first.
        ignored: True where a mask's pixels are left out of the loss and the scores.
    """

    pixels: np.ndarray
    palette: np.ndarray | None = None
    alpha: bool = False
    alpha_may_be_data: bool = False
    one_bit: bool = False
    inverted_from: int | None = None
    lossy: bool = False
    orientation: int = 1
    nodata: float | None = None
    pages: int = 1
    warnings: tuple[tuple[str, str], ...] = ()
    geometry: Geometry | None = None
    legend: tuple[str, ...] = ()
    regions: tuple[Region, ...] = ()
    ignored: np.ndarray | None = None


def geometry_of(decoded: DecodedFile) -> Geometry:
    """Returns the file's geometry, which is only a shape for a format such as PNG."""
    size = decoded.pixels.shape[:2]
    return decoded.geometry or Geometry((decoded.pages, *size) if decoded.pages > 1 else size)


def check_size(height: int, width: int, max_pixels: int, *, bands: int = 1) -> None:
    """Raises `BadFileError` for a size that is empty or too large. Call it before allocating."""
    if min(height, width, bands) < 1:
        raise BadFileError("corrupt", f"the header gives the size {width}x{height}")
    if height * width * max(1, bands / _BANDS_ALLOWED_AT_FULL_SIZE) > max_pixels:
        size = f"{width:,}x{height:,} pixels" + (f" in {bands:,} bands" if bands > 4 else "")
        raise BadFileError(
            "too_large", f"the header claims {size}, and the limit is {max_pixels:,}"
        )


def with_bands(pixels: np.ndarray) -> np.ndarray:
    """Returns height x width x bands, adding the last axis if it is absent."""
    return pixels[..., None] if pixels.ndim == 2 else pixels


def exif_orientation(block: bytes) -> int:
    """Returns the orientation from 1 to 8. Damaged metadata counts as upright."""
    if not block:
        return 1
    from PIL import ExifTags, Image

    exif, tag, stored = Image.Exif(), ExifTags.Base.Orientation, 1
    with contextlib.suppress(Exception):  # Pillow raises every kind on a damaged block.
        exif.load(block)
        stored = exif[tag]
    return int(stored) if stored in range(1, 9) else 1


def oriented(decoded: DecodedFile) -> DecodedFile:
    """Returns the file rotated and mirrored as its EXIF orientation says."""
    pixels, orientation = decoded.pixels, decoded.orientation
    if orientation >= 5:
        pixels = pixels.swapaxes(0, 1)
    rows = -1 if orientation in (3, 4, 7, 8) else 1
    columns = -1 if orientation in (2, 3, 6, 7) else 1
    height, width = pixels.shape[:2]
    flips = [[rows, 0, (height - 1) * (rows < 0)], [0, columns, (width - 1) * (columns < 0)]]
    to_stored = np.array([*(flips[::-1] if orientation >= 5 else flips), [0, 0, 1]])
    return dataclasses.replace(
        decoded,
        pixels=np.ascontiguousarray(pixels[::rows, ::columns]),
        geometry=geometry_of(decoded).regridded((height, width), to_stored),
        orientation=1,
    )


def cropped(decoded: DecodedFile, rows: slice, columns: slice) -> DecodedFile:
    """Returns a copy of a part of the file, with its geometry and its shapes."""
    regions = []
    for region in decoded.regions:
        spans = list(zip(region.box, (rows, columns), strict=True))
        inside = region.inside[
            tuple(slice(max(w.start - b.start, 0), max(w.stop - b.start, 0)) for b, w in spans)
        ]
        if inside.any():
            top, left = (max(box.start - window.start, 0) for box, window in spans)
            box = slice(top, top + inside.shape[0]), slice(left, left + inside.shape[1])
            regions.append(region._replace(box=box, inside=inside))
    pixels = decoded.pixels[rows, columns].copy()
    shift = np.array([[1, 0, rows.start], [0, 1, columns.start], [0, 0, 1]])
    return dataclasses.replace(
        decoded,
        pixels=pixels,
        geometry=geometry_of(decoded).regridded(pixels.shape[:2], shift),
        regions=tuple(regions),
        ignored=None if decoded.ignored is None else decoded.ignored[rows, columns],
    )
