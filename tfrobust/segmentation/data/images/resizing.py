"""Resizes images smoothly, and masks by nearest neighbour."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
from PIL import Image

Size = tuple[int, int]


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


def resize_nearest(array: np.ndarray, size: Size) -> np.ndarray:
    """Returns a mask or an image at another height and width, with no new value in it."""
    if array.shape[:2] == tuple(size):
        return array
    sides = zip(size, array.shape, strict=False)
    return array[np.ix_(*(((np.arange(new) + 0.5) * old / new).astype(int) for new, old in sides))]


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
