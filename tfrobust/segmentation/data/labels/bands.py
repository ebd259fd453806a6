"""Reads a mask that has a band for each class."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from tfrobust.segmentation.data.formats.decoded_file import DecodedFile
from tfrobust.segmentation.data.labels.class_list import BACKGROUND, ClassList, Entry
from tfrobust.segmentation.data.labels.masks import MaskSummary
from tfrobust.segmentation.data.labels.shapes import Canvas


def drawn_from_bands(mask: DecodedFile, max_pixels: int) -> DecodedFile:
    """Draws each band as a class, if each is on or off. Three bands are read as colours."""
    pixels, bands = mask.pixels, mask.pixels.shape[-1]
    if bands in (1, 3) or _has_opacity(mask) or (pixels == pixels[..., :1]).all():
        return mask
    if not ((pixels == 0) | (pixels == pixels.max(axis=(0, 1)))).all():
        return mask
    canvas = Canvas((pixels.shape[0], pixels.shape[1]), max_pixels)
    for band in range(bands):
        canvas.add(_name(band), pixels[..., band] != 0, is_object=False)
    drawn = canvas.decoded()
    unused = (name for name in map(_name, range(bands)) if name not in drawn.legend)
    legend = (*drawn.legend, *unused)
    return dataclasses.replace(
        mask, pixels=drawn.pixels, alpha=False, legend=legend, regions=drawn.regions
    )


def band_classes(masks: Sequence[MaskSummary], path: str) -> tuple[ClassList, bool] | None:
    """Returns the bands as classes if most masks have such, and whether one is the background.

    The first band is the background if no mask has a pixel that is off in every band.
    """
    banded = [each for each in masks if each.legend]
    if len(banded) * 2 <= sum(len(each.labels) > 1 or bool(each.legend) for each in masks):
        return None
    count = sorted(len(each.legend) - 1 for each in banded)[len(banded) // 2]
    entries = tuple(Entry(_name(band), band) for band in range(count))
    has_gaps = any(each.legend[label] == BACKGROUND for each in banded for label in each.labels)
    return ClassList(path, entries, are_drawn=True), not has_gaps


def _has_opacity(mask: DecodedFile) -> bool:
    """Returns whether the last band is opacity. TIFF writers tag any fourth band so.

    It is none if 1 is the greatest value, or if it would hide a drawing in colour.
    """
    if not (mask.alpha and mask.alpha_may_be_data):
        return mask.alpha
    colour, last = mask.pixels[..., :-1], mask.pixels[..., -1]
    if mask.pixels.dtype.kind != "f" and mask.pixels.max() == 1:
        return False
    hidden = colour[last == 0]
    return bool((hidden == hidden[:, :1]).all() or (colour == colour[0, 0]).all())


def _name(band: int) -> str:
    return f"band {band}"
