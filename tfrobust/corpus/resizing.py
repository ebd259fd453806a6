"""Resizes images smoothly, and masks by nearest neighbour."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from PIL import Image


def resize_smoothly(
    image: np.ndarray, size: tuple[int, int], *, rounded: bool = True
) -> np.ndarray:
    """Returns an image at another height and width. Bytes stay bytes if `rounded`."""
    if image.shape[:2] == tuple(size):
        return image
    return by_band(image, lambda band: band.resize(size[::-1], Image.Resampling.BILINEAR), rounded)


def resize_nearest(array: np.ndarray, size: tuple[int, int]) -> np.ndarray:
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
