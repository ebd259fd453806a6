"""Standardizes each volume by its own mean and deviation, for scans in different units."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import functools
from collections.abc import Iterable

import numpy as np

from tfrobust.segmentation.data.alignment import decode_image
from tfrobust.segmentation.data.errors import BadFileError
from tfrobust.segmentation.data.files import file_stamp
from tfrobust.segmentation.data.images.conversion import (
    CleanImage,
    ImageFacts,
    ImageFormat,
    check_format,
    clean_image,
    convert,
)
from tfrobust.segmentation.data.pairs import Pair

_WIDE_RATIO = 5
_SAMPLED_PIXELS = 65_536


def differ_widely(images: list[tuple[Pair, ImageFacts]]) -> bool:
    """Returns whether the data set is mostly volumes, and their intensities differ widely."""
    volumes: dict[str, list[ImageFacts]] = collections.defaultdict(list)
    for pair, facts in images:
        if pair.slice is not None:
            volumes[pair.image].append(facts)
    slices = [facts for each in volumes.values() for facts in each]
    if len(slices) * 2 <= len(images) or all(each.dtype == "uint8" for each in slices):
        return False
    # The median, so that one wild slice does not change how the others are read.
    spreads = [np.median(some) for v in volumes.values() if (some := [s.std for s in v if s.std])]
    return bool(spreads) and bool(max(spreads) > _WIDE_RATIO * min(spreads))


def pixels_of(pair: Pair, picture: CleanImage, wanted: ImageFormat, max_pixels: int) -> np.ndarray:
    """Converts an image to `wanted`, and standardizes it if that asks for `per_volume`."""
    pixels = convert(picture, wanted)
    if not wanted.per_volume:
        return pixels
    if pair.slice is None:
        mean, std = pooled([moments(picture, wanted)])
    else:
        whole = Pair("", pair.image, "", channels=pair.channels, turns=(pair.turns[0], None))
        mean, std = _of_volume(whole, tuple(map(file_stamp, whole.files)), wanted, max_pixels)
    return ((pixels - mean) / std).astype(np.float32)


def moments(picture: CleanImage, wanted: ImageFormat) -> np.ndarray:
    """Returns the count, mean and variance of each channel, without the nodata pixels."""
    values = convert(picture, wanted).reshape(-1, wanted.channels)
    if picture.nodata is not None:
        values = values[~picture.nodata.ravel()]
    some = np.ascontiguousarray(values[:: len(values) // _SAMPLED_PIXELS | 1].T, np.float64)
    return np.stack([np.full(len(some), len(values)), some.mean(axis=1), some.var(axis=1)])


def moments_of(pairs: Iterable[Pair], wanted: ImageFormat, max_pixels: int) -> list[np.ndarray]:
    """Returns the `moments` of each image. Bad files are skipped: the reader reports them."""
    rows = []
    for pair in pairs:
        with contextlib.suppress(BadFileError):
            rows.append(_moments_of(pair, wanted, max_pixels))
    return rows


def _moments_of(pair: Pair, wanted: ImageFormat, max_pixels: int) -> np.ndarray:
    picture = clean_image(decode_image(pair, max_pixels))
    check_format(picture.facts, wanted)
    return moments(picture, wanted)


def pooled(rows: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Combines `moments` into one mean and a deviation above 0, leaving out extreme images."""
    counts, means, variances = np.stack(rows, axis=1)
    reach = (np.abs(means) + np.sqrt(variances)).max(axis=1)
    sane = reach <= 1000 * (np.median(reach) or reach.max())
    mean = np.average(means[sane], axis=0, weights=counts[sane])
    spread = variances[sane] + (means[sane] - mean) ** 2
    std = np.sqrt(np.average(spread, axis=0, weights=counts[sane]))
    return mean, np.where(std > 0, std, 1.0)


@functools.lru_cache(maxsize=65_536)
def _of_volume(
    whole: Pair, _stamps: object, wanted: ImageFormat, max_pixels: int
) -> tuple[np.ndarray, np.ndarray]:
    """Returns a volume's mean and deviation. `_stamps` renews the cache when a file changes."""
    count = decode_image(dataclasses.replace(whole, slice=0), max_pixels).pages
    rows = []
    for index in range(count):
        try:
            rows.append(_moments_of(dataclasses.replace(whole, slice=index), wanted, max_pixels))
        except BadFileError as bad_file:  # Do not cache a result that a passing fault changed.
            if bad_file.code in ("unreadable", "out_of_memory"):
                raise
    if not rows:
        raise BadFileError("unreadable", "the volume has changed while it was read", "read")
    return pooled(rows)
