"""Converts decoded images to the bands and the bit depth that the whole data set uses."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Collection

import numpy as np

from tfrobust.faults import counted
from tfrobust.segmentation.data.errors import BadFileError
from tfrobust.segmentation.data.formats.decoded_file import DecodedFile

_FULL_SCALES = (1.0, 255.0, 4095.0, 65535.0)
_DEPTH_NAMES = {"uint8": "8-bit", "uint16": "16-bit", "float32": "float or signed"}
_LUMA = np.array([0.299, 0.587, 0.114], np.float32)
_FLOAT_FILL_VALUES = 1e30


@dataclasses.dataclass(frozen=True, kw_only=True)
class ImageFormat:
    """What every image of a data set is converted to.

    Attributes:
        channels: The number of bands.
        dtype: `uint8`, `uint16` or `float32`. With `None`, each file keeps its own.
        full_scale: The value of white, to which a file of another depth is scaled.
        per_volume: Whether each volume is brought to a mean of 0 and a deviation of 1.
        axes: The way that volumes are turned to lie, such as `RAS`. Empty leaves each as it is.
    """

    channels: int
    dtype: str | None = None
    full_scale: float = 255.0
    per_volume: bool = False
    axes: str = ""

    def __str__(self) -> str:
        bands = {1: "grey", 3: "RGB"}.get(self.channels, f"{self.channels} bands")
        if self.per_volume:
            return f"{bands}; intensities differ widely, so each volume is scaled by its own"
        return f"{bands}, {_DEPTH_NAMES[self.dtype]}" if self.dtype else bands


@dataclasses.dataclass(frozen=True, slots=True)
class ImageFacts:
    """What the checks need to know about an image, so that its pixels need not be kept.

    Attributes:
        spare_band: Whether one more band follows that looks like opacity. It is dropped, unless
            the data set has that many bands.
        mean: The mean of the pixels. Like `std`, it is 0 until `with_moments` measures it.
    """

    height: int
    width: int
    channels: int
    spare_band: bool
    dtype: str
    lowest: float
    highest: float
    mean: float = 0.0
    std: float = 0.0


@dataclasses.dataclass(frozen=True)
class CleanImage:
    """The result of `clean_image`. `nodata` is true where a pixel was filled with the mean."""

    pixels: np.ndarray
    nodata: np.ndarray | None
    facts: ImageFacts
    warnings: tuple[tuple[str, str], ...]


def clean_image(decoded: DecodedFile) -> CleanImage:
    """Looks up a palette, drops opacity, and fills the pixels that hold no measurement."""
    pixels, spare_band = decoded.pixels, False
    if decoded.palette is not None:
        palette = full_palette(decoded)
        grey = bool((palette == palette[:, :1]).all())
        pixels = (palette[:, :1] if grey else palette)[pixels[..., 0]]
    elif decoded.alpha_may_be_data:
        last = pixels[..., -1]
        opaque = np.iinfo(last.dtype).max if last.dtype.kind in "iu" else 1
        spare_band = bool(((last == opaque) | (last == 0)).all() and last.any())
    elif decoded.alpha:
        pixels = pixels[..., :-1]
    nodata = _find_nodata(pixels, decoded.nodata)
    if pixels.dtype not in (np.uint8, np.uint16):
        with np.errstate(over="ignore", invalid="ignore"):
            pixels = pixels.astype(np.float32, copy=False)
    warnings = []
    if nodata is not None:
        if nodata.all():
            raise BadFileError("no_valid_pixels", "every pixel is NaN, infinite or nodata", "check")
        fill = pixels[~nodata].mean(axis=0, dtype=np.float64).astype(pixels.dtype)
        pixels = np.where(nodata[..., None], fill, pixels)
        count = counted(int(nodata.sum()), "pixel")
        warnings.append(("nodata", f"NaN, infinity or the nodata value in {count}"))
    if _is_constant(pixels):
        value = ", ".join(f"{each:g}" for each in pixels[0, 0, :4])
        warnings.append(("constant_image", f"every pixel has the value {value}"))
    height, width, bands = pixels.shape
    dtype = str(pixels.dtype)
    span = (0.0, 255.0) if dtype == "uint8" else (float(pixels.min()), float(pixels.max()))
    facts = ImageFacts(height, width, bands - spare_band, spare_band, dtype, *span)
    return CleanImage(pixels, nodata, facts, tuple(warnings))


def with_moments(picture: CleanImage) -> ImageFacts:
    """Returns the facts with the mean and the deviation of a sample of the pixels."""
    facts = picture.facts
    some = picture.pixels[:: 1 + facts.height // 48, :: 1 + facts.width // 48].astype(np.float64)
    return dataclasses.replace(facts, mean=float(some.mean()), std=float(some.std()))


def full_palette(decoded: DecodedFile) -> np.ndarray:
    """Returns the palette, with black for the indices that lie past its end."""
    assert decoded.palette is not None
    missing = max(0, int(decoded.pixels.max()) + 1 - len(decoded.palette))
    return np.pad(decoded.palette, ((0, missing), (0, 0))) if missing else decoded.palette


def majority_format(images: Collection[ImageFacts]) -> ImageFormat:
    """Returns the bands and the depth that most images have. A tie goes to the greater."""
    if not images:
        return ImageFormat(channels=3, dtype="uint8")
    votes = collections.Counter(each.channels for each in images)
    channels = max(votes, key=lambda n: (votes[n], n))
    if channels not in (1, 3) and votes[1] + votes[3] > votes[channels]:
        channels = 3 if votes[3] >= votes[1] else 1
    depths = collections.Counter(each.dtype for each in images)
    dtype = max(depths, key=lambda name: (depths[name], np.dtype(name).itemsize))
    peaks = sorted(each.highest for each in images if each.dtype == dtype)
    full_scale = _full_scale(dtype, peaks[len(peaks) * 9 // 10])
    return ImageFormat(channels=channels, dtype=dtype, full_scale=full_scale)


def check_format(facts: ImageFacts, wanted: ImageFormat) -> list[tuple[str, str]]:
    """Returns the warnings of converting an image, or raises `BadFileError` if it cannot be."""
    ordinary = facts.channels in (1, 3) and wanted.channels in (1, 3)
    if not ordinary and wanted.channels not in (facts.channels, facts.channels + facts.spare_band):
        have = counted(facts.channels, "band")
        message = f"the image has {have}, and the data set has {wanted.channels}"
        raise BadFileError("channel_mismatch", message, "check")
    if wanted.per_volume or wanted.dtype in (None, facts.dtype):
        return []
    assert wanted.dtype is not None
    factor = _depth_factor(facts, wanted)
    message = f"the image is {_DEPTH_NAMES[facts.dtype]} among {_DEPTH_NAMES[wanted.dtype]} ones"
    if wanted.dtype != "float32" and (
        facts.lowest < 0 or facts.highest * factor > np.iinfo(wanted.dtype).max + 0.5
    ):
        span = f"{facts.lowest:g} to {facts.highest:g}"
        raise BadFileError(
            "depth_mismatch", f"{message}, and its values ({span}) do not fit", "check"
        )
    change = "kept" if factor == 1 else f"multiplied by {factor:.4g}"
    return [("mixed_depth", f"{message}: its values are {change}")]


def convert(picture: CleanImage, wanted: ImageFormat) -> np.ndarray:
    """Returns the pixels in the `wanted` format. Call `check_format` first."""
    pixels, facts = picture.pixels, picture.facts
    dtype = np.dtype(wanted.dtype or facts.dtype)
    if facts.spare_band and pixels.shape[-1] != wanted.channels:
        pixels = pixels[..., :-1]
    if pixels.shape[-1] == 3 and wanted.channels == 1:
        pixels = (pixels @ _LUMA)[..., None]
    if wanted.per_volume:
        pixels = pixels.astype(np.float32)
    elif dtype != facts.dtype:
        pixels = pixels * np.float32(_depth_factor(facts, wanted))
    if pixels.dtype != dtype:
        pixels = np.rint(pixels).clip(0, np.iinfo(dtype).max).astype(dtype)
    if pixels.shape[-1] != wanted.channels:
        pixels = pixels.repeat(wanted.channels, axis=-1)
    return np.ascontiguousarray(pixels)


def _find_nodata(pixels: np.ndarray, tagged: float | None) -> np.ndarray | None:
    missing = None
    if pixels.dtype.kind == "f":
        with np.errstate(invalid="ignore"):
            small = pixels.dtype == np.float16
            valid = np.isfinite(pixels) if small else np.abs(pixels) < _FLOAT_FILL_VALUES
        missing = ~valid.all(axis=-1)
    if tagged is not None:
        with np.errstate(over="ignore", invalid="ignore"):
            equal = pixels == tagged
        # In unsigned data the tag is 0 or the maximum, which one band of a real pixel may hold.
        found = equal.all(axis=-1) if pixels.dtype.kind == "u" else equal.any(axis=-1)
        missing = found if missing is None else missing | found
    return missing if missing is not None and missing.any() else None


def _is_constant(pixels: np.ndarray) -> bool:
    first = pixels[0, 0]
    return bool((pixels[::16, ::16] == first).all() and (pixels == first).all())


def _full_scale(dtype: str, highest: float) -> float:
    """Returns the value of white: the end of the smallest usual range that holds `highest`."""
    scales = _FULL_SCALES if dtype == "float32" else _FULL_SCALES[1:]
    return next((scale for scale in scales if highest <= scale), highest)


def _depth_factor(facts: ImageFacts, wanted: ImageFormat) -> float:
    """Returns the factor that takes an image's white to that of the data set.

    It is 1 between two ranges wider than 8 bits, whose values are usually measurements.
    """
    own = _full_scale(facts.dtype, facts.highest)
    if "uint8" in (facts.dtype, wanted.dtype) or 1.0 in (own, wanted.full_scale):
        return wanted.full_scale / own
    return 1.0
