"""Colours packed into one integer, as 0xRRGGBB."""

from __future__ import annotations

import numpy as np

GREY = 0x010101
WHITE = 0xFFFFFF

Colour = tuple[int, int, int]


def pack(pixels: np.ndarray) -> np.ndarray:
    """Packs the last axis of an RGB array."""
    packed = pixels[..., 0].astype(np.int32)
    for band in (1, 2):
        packed <<= 8
        packed |= pixels[..., band].astype(np.uint8, copy=False)
    return packed


def unpack(colour: int) -> Colour:
    """Returns the red, green and blue of a packed colour."""
    return colour >> 16 & 255, colour >> 8 & 255, colour & 255


def is_grey(colour: int) -> bool:
    """Returns whether the three channels are equal."""
    return colour == (colour & 255) * GREY


def distance(one: int, other: int) -> int:
    """Returns the largest difference in any channel."""
    return max(abs(a - b) for a, b in zip(unpack(one), unpack(other), strict=True))
