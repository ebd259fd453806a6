"""Resizes images smoothly, and masks by nearest neighbour."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

import numpy as np
from PIL import Image

from tfrobust.segmentation.data.geometry import Size


def resized_size(size: Sequence[int], resize: Size | None, resize_from: Size | None = None) -> Size:
    """Returns `resize`, or `size` changed by the factor that takes `resize_from` to `resize`."""
    height, width = resize or size
    if resize and resize_from:
        sides = zip(size, resize, resize_from, strict=True)
        height, width = (max((2 * n * new + old) // (2 * old), 1) for n, new, old in sides)
    return height, width


def resize_smoothly(image: np.ndarray, size: Size, *, rounded: bool = True) -> np.ndarray:
    """Returns an image at another height and width. Bytes stay bytes if `rounded`."""
    if image.shape[:2] == tuple(size):
        return image
    return by_band(image, lambda band: band.resize(size[::-1], Image.Resampling.BILINEAR), rounded)


def resize_nearest(array: np.ndarray, size: Sequence[int]) -> np.ndarray:
    """Returns a mask or an image with other lengths of its first axes, and no new value."""
    if array.shape[: len(size)] == tuple(size):
        return array
    sides = zip(size, array.shape, strict=False)
    return array[np.ix_(*(((np.arange(new) + 0.5) * old / new).astype(int) for new, old in sides))]


def resampled_shape(
    shape: Sequence[int], spacing: Sequence[float] | None, wanted: Sequence[float] | None
) -> tuple[int, ...]:
    """Returns the slices, height and width of a volume at another spacing, if both are known."""
    if not (spacing and wanted):
        return tuple(shape[:3])
    return tuple(max(round(n * a / b), 1) for n, a, b in zip(shape, spacing, wanted, strict=False))


def resample_volume(volume: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    """Returns slices x height x width x channels at another size, interpolated linearly."""
    if volume.shape[:3] == tuple(shape):
        return volume
    size = shape[1], shape[2]
    resized = (resize_smoothly(each, size, rounded=False) for each in volume)
    result = np.empty((*shape, volume.shape[3]), np.float32)
    for index, each in enumerate(between_slices(resized, len(volume), shape[0])):
        result[index] = each
    return result


def between_slices(slices: Iterator[np.ndarray], count: int, wanted: int) -> Iterator[np.ndarray]:
    """Yields `wanted` slices that are interpolated from `count`, and holds only two at a time."""
    below = above = next(slices)
    reached = 0
    for place in np.clip((np.arange(wanted) + 0.5) * count / wanted - 0.5, 0, count - 1).tolist():
        while reached < place:
            below, above, reached = above, next(slices), reached + 1
        share = np.float32(reached - place)
        yield above * (1 - share) + below * share if share else above


def by_band(
    image: np.ndarray, change: Callable[[Image.Image], Image.Image], rounded: bool = True
) -> np.ndarray:
    """Applies a Pillow operation at full depth. Bytes stay bytes, and the rest become float32."""
    dtype = np.uint8 if rounded and image.dtype == np.uint8 else np.float32
    if dtype == np.uint8 and image.shape[2] == 3:
        return np.asarray(change(Image.fromarray(image)))
    bands = (Image.fromarray(band.astype(dtype)) for band in np.moveaxis(image, -1, 0))
    return np.dstack([np.asarray(change(band)) for band in bands])


def is_scaled(small: Size, large: Size, scale: float) -> bool:
    """Returns whether the second size is `scale` times the first, but for rounding."""
    return all(abs(a * scale - b) <= max(scale, 1) for a, b in zip(small, large, strict=True))
