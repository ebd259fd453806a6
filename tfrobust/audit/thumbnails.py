"""Draws the small pictures of the audit's page."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from tfrobust.segmentation.data import (
    Crash,
    LabelScheme,
    Pair,
    ReadLimits,
    map_isolated,
    read_preview,
)
from tfrobust.segmentation.data.images import display
from tfrobust.segmentation.data.images.resizing import resize_nearest

_SIDE = 200
_UNKNOWN_COLOUR = (255, 0, 255)


class Thumbnails(NamedTuple):
    """A sample's image, and its mask laid over it, in RGB. Either may be unreadable."""

    image: np.ndarray | None = None
    mask: np.ndarray | None = None


def draw_pairs(
    pairs: Iterable[Pair], scheme: LabelScheme, limits: ReadLimits
) -> dict[Pair, Thumbnails]:
    """Draws each pair in a worker process, since its files may be damaged."""
    todo = list(dict.fromkeys(pairs))
    draw = functools.partial(_draw, scheme=scheme, max_pixels=limits.max_pixels)
    return {
        todo[position]: Thumbnails() if isinstance(result, Crash) else result
        for position, result in map_isolated(draw, todo, timeout=limits.decode_timeout)
    }


def _draw(pair: Pair, *, scheme: LabelScheme, max_pixels: int) -> Thumbnails:
    """Draws the image, and the mask over it. A mask that does not fit its image stands alone."""
    preview = read_preview(pair, scheme, max_pixels)
    picture = None if preview.image is None else display.displayable(_small(preview.image))
    if preview.mask is None:
        return Thumbnails(picture)
    fits = preview.image is not None and preview.image.shape[:2] == preview.mask.shape
    if picture is not None and fits:
        painted = display.overlay(picture, _small(preview.mask), scheme.colours)
    else:
        painted = display.coloured(_small(preview.mask), scheme.colours)
    if preview.unknown is not None:
        painted[_small(preview.unknown)] = _UNKNOWN_COLOUR
    return Thumbnails(picture, painted)


def _small(array: np.ndarray) -> np.ndarray:
    scale = _SIDE / max(array.shape[:2])
    height, width = (max(1, round(side * scale)) for side in array.shape[:2])
    return resize_nearest(array, (height, width))
