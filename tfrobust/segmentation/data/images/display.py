"""Turns images and masks into 8-bit RGB pictures for reports and overlays."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tfrobust.segmentation.data.labels.colours import Colour

IGNORED_COLOUR = (255, 255, 255)

_PIXELS_AT_ONCE = 2**20


def displayable(image: np.ndarray) -> np.ndarray:
    """Returns the first three bands, or the first as grey. Other depths are stretched to 8 bits."""
    bands = image[..., : 3 if image.shape[-1] >= 3 else 1]
    if bands.dtype != np.uint8:
        low, high = np.percentile(bands, [0.5, 99.5]).tolist()
        scaled = np.subtract(bands, low, dtype=np.float32)
        scaled *= 255 / ((high - low) or 1)
        bands = scaled.clip(0, 255, out=scaled).astype(np.uint8)
    return bands if bands.shape[-1] == 3 else bands.repeat(3, axis=-1)


def coloured(indices: np.ndarray, colours: Sequence[Colour]) -> np.ndarray:
    """Paints each class in its colour. An index past the last class gets `IGNORED_COLOUR`."""
    return np.array([*colours, IGNORED_COLOUR], np.uint8).take(indices, axis=0, mode="clip")


def overlay(picture: np.ndarray, indices: np.ndarray, colours: Sequence[Colour]) -> np.ndarray:
    """Tints a picture with the colour of each pixel's class. A black class leaves it as it is."""
    result = np.empty_like(picture)
    step = max(_PIXELS_AT_ONCE // picture.shape[1], 1)
    for rows in (slice(top, top + step) for top in range(0, len(picture), step)):
        paint = coloured(indices[rows], colours)
        blend = (picture[rows] * 0.45 + paint * 0.55).astype(np.uint8)
        result[rows] = np.where(paint.any(axis=-1, keepdims=True), blend, picture[rows])
    return result


def outlined(picture: np.ndarray, numbers: np.ndarray) -> np.ndarray:
    """Draws a white line between every two objects, and around each."""
    edge = np.zeros(numbers.shape, bool)
    edge[1:] = numbers[1:] != numbers[:-1]
    edge[:, 1:] |= numbers[:, 1:] != numbers[:, :-1]
    return np.where(edge[..., None], np.uint8(255), picture)
