"""Colours packed into one integer, as 0xRRGGBB."""

from __future__ import annotations

import re

import numpy as np

GREY = 0x010101
WHITE = 0xFFFFFF
_HEX = re.compile(r"(?:#|0x)([0-9a-f]{6})(?:ff)?", re.IGNORECASE)
_TRIPLE = re.compile(r"(?:rgb)?[(\[]?\s*(\d+)[,;\s]+(\d+)[,;\s]+(\d+)\s*[)\]]?", re.IGNORECASE)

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


def parse_colour(text: str) -> int | None:
    """Reads `#ff8800`, `255,136,0` or `rgb(255, 136, 0)`."""
    if found := _HEX.fullmatch(text):
        return int(found[1], 16)
    if found := _TRIPLE.fullmatch(text[:40]):
        red, green, blue = map(int, found.groups())
        return red << 16 | green << 8 | blue if max(red, green, blue) <= 255 else None
    return None
