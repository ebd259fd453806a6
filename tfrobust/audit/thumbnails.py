"""Draws the small pictures of the audit's page."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable, Iterable
from typing import NamedTuple, TypeVar

import numpy as np
from PIL import Image, ImageFilter

from tfrobust.faults import SampleId
from tfrobust.segmentation.data import (
    Crash,
    LabelScheme,
    Pair,
    ReadLimits,
    map_isolated,
    read_preview,
)
from tfrobust.segmentation.data.errors import BadFileError
from tfrobust.segmentation.data.formats import decode_file
from tfrobust.segmentation.data.formats.decoded_file import DecodedFile
from tfrobust.segmentation.data.formats.registry import is_volume
from tfrobust.segmentation.data.images import display
from tfrobust.segmentation.data.images.conversion import clean_image
from tfrobust.segmentation.data.images.resizing import resize_nearest

Item = TypeVar("Item")

_SIDE = 200
_MOST_LABELS = 64
_UNKNOWN_COLOUR = (255, 0, 255)


class Thumbnails(NamedTuple):
    """A sample's image, and its mask laid over it, in RGB. Either may be unreadable."""

    image: np.ndarray | None = None
    mask: np.ndarray | None = None


def draw_pairs(
    pairs: Iterable[Pair], scheme: LabelScheme, limits: ReadLimits
) -> dict[Pair, Thumbnails]:
    """Draws each pair, with its mask over its image."""
    draw = functools.partial(_draw, scheme=scheme, max_pixels=limits.max_pixels)
    return _drawn_in_workers(draw, pairs, limits)


def draw_files(samples: Iterable[SampleId], limits: ReadLimits) -> dict[SampleId, Thumbnails]:
    """Draws the first two files of each sample as they are."""
    present = (each for each in samples if each.path and os.path.isfile(each.path))
    draw = functools.partial(_draw_files, max_pixels=limits.max_pixels)
    return _drawn_in_workers(draw, present, limits)


def _drawn_in_workers(
    draw: Callable[[Item], Thumbnails], items: Iterable[Item], limits: ReadLimits
) -> dict[Item, Thumbnails]:
    """A damaged file may crash its decoder, and then has no picture."""
    distinct = list(dict.fromkeys(items))
    results = map_isolated(draw, distinct, timeout=limits.decode_timeout) if distinct else ()
    return {distinct[n]: Thumbnails() if isinstance(each, Crash) else each for n, each in results}


def thumbnail_of(decoded: DecodedFile) -> np.ndarray:
    """Returns a small picture. One of a few dark values is a mask, and each gets a colour."""
    pixels = _small(clean_image(decoded).pixels)
    values, ranks = np.unique(pixels[..., 0], return_inverse=True)
    if (
        pixels.shape[-1] > 1
        or len(values) > _MOST_LABELS
        or np.sort(values)[:2][-1] >= _MOST_LABELS
    ):
        return display.displayable(pixels)
    scheme = LabelScheme(names=("",) * _MOST_LABELS, labels=tuple(range(_MOST_LABELS)))
    return display.coloured(values.astype(int)[ranks].reshape(pixels.shape[:2]), scheme.colours)


def _draw_files(sample: SampleId, *, max_pixels: int) -> Thumbnails:
    pictures = []
    # If the file at fault cannot be drawn, a picture of its partner would be taken for it.
    with contextlib.suppress(BadFileError):
        for path in sample.files[:2]:
            page = sample.item if is_volume(path) else None
            pictures.append(thumbnail_of(decode_file(path, max_pixels=max_pixels, page=page)))
    return Thumbnails(*pictures)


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
        # A few pixels would vanish from a thumbnail, so each is drawn where it falls, and larger.
        places = (np.argwhere(preview.unknown) + 0.5) * painted.shape[:2] / preview.unknown.shape
        marked = np.zeros(painted.shape[:2], np.uint8)
        marked[tuple(places.astype(int).T)] = 1
        marked |= _small(preview.unknown)
        if marked.mean() < 0.002:
            marked = np.asarray(Image.fromarray(marked).filter(ImageFilter.MaxFilter(7)))
        painted[marked > 0] = _UNKNOWN_COLOUR
    return Thumbnails(picture, painted)


def _small(array: np.ndarray) -> np.ndarray:
    scale = _SIDE / max(array.shape[:2])
    height, width = (max(1, round(side * scale)) for side in array.shape[:2])
    return resize_nearest(array, (height, width))
