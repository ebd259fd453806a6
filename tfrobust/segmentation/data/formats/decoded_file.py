"""The pixels of one file, as its decoder found them."""

from __future__ import annotations

import contextlib
import dataclasses
import warnings

import numpy as np

from tfrobust.segmentation.data.errors import BadFileError

_BANDS_ALLOWED_AT_FULL_SIZE = 16

warnings.filterwarnings("ignore", module="PIL.TiffImagePlugin")  # Its remarks on damaged EXIF.


@dataclasses.dataclass(frozen=True, kw_only=True)
class DecodedFile:
    """One decoded page.

    Attributes:
        pixels: Height x width x bands, at the file's own depth, not yet oriented.
        palette: The RGB colours that `pixels` index, if they do.
        alpha: Whether the last band is opacity.
        alpha_may_be_data: Whether it only looks so, in a format that also stores a fourth band.
        one_bit: Whether the file has two levels, which are given as 0 and 255.
        lossy: Whether the compression changes values.
        orientation: The EXIF orientation, from 1 to 8.
        nodata: The value that the file declares as "not measured".
        pages: How many pages the file has.
        warnings: The code and message of each oddity that left the pixels whole.
        axes: Where the axes of a volume point, such as `RAS`, if its header says.
        legend: The class name of each value, where the pixels were drawn from an annotation.
        overlap: How many pixels several of those classes claimed.
        ignored: True where a mask's pixels do not count.
    """

    pixels: np.ndarray
    palette: np.ndarray | None = None
    alpha: bool = False
    alpha_may_be_data: bool = False
    one_bit: bool = False
    lossy: bool = False
    orientation: int = 1
    nodata: float | None = None
    pages: int = 1
    warnings: tuple[tuple[str, str], ...] = ()
    axes: str = ""
    legend: tuple[str, ...] = ()
    overlap: int = 0
    ignored: np.ndarray | None = None


def check_size(height: int, width: int, max_pixels: int, *, bands: int = 1) -> None:
    """Refuses the size that a header claims, before anything is allocated."""
    if min(height, width, bands) < 1:
        raise BadFileError("corrupt", f"the header gives the size {width}x{height}")
    if height * width * max(1, bands / _BANDS_ALLOWED_AT_FULL_SIZE) > max_pixels:
        size = f"{width:,}x{height:,} pixels" + (f" in {bands:,} bands" if bands > 4 else "")
        raise BadFileError(
            "too_large", f"the header claims {size}, and the limit is {max_pixels:,}"
        )


def with_bands(pixels: np.ndarray) -> np.ndarray:
    """Gives a plane its axis of bands."""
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


def oriented(pixels: np.ndarray, orientation: int) -> np.ndarray:
    """Turns stored pixels the way that an EXIF orientation says."""
    if orientation == 1:
        return pixels
    if orientation >= 5:
        pixels = pixels.swapaxes(0, 1)
    rows = -1 if orientation in (3, 4, 7, 8) else 1
    columns = -1 if orientation in (2, 3, 6, 7) else 1
    return np.ascontiguousarray(pixels[::rows, ::columns])
