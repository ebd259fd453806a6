"""Reads whatever can be read of a faulty pair, so that a report can show it."""

from __future__ import annotations

import contextlib
import dataclasses

import numpy as np

from tfrobust.segmentation.data.alignment import (
    aligned,
    check_sizes,
    decode_image,
    decode_mask,
    size_of,
    upright,
)
from tfrobust.segmentation.data.errors import BadFileError
from tfrobust.segmentation.data.images.conversion import clean_image
from tfrobust.segmentation.data.images.resizing import resize_nearest
from tfrobust.segmentation.data.labels.masks import Mask
from tfrobust.segmentation.data.labels.scheme import LabelScheme
from tfrobust.segmentation.data.labels.to_classes import class_indices, exact_indices
from tfrobust.segmentation.data.pairs import Pair


@dataclasses.dataclass
class Preview:
    """The parts of a pair that could be read. They may differ in size.

    Attributes:
        image: Height x width x bands.
        mask: Class indices.
        unknown: True where the mask holds a label that the scheme lacks.
    """

    image: np.ndarray | None = None
    mask: np.ndarray | None = None
    unknown: np.ndarray | None = None


def read_preview(pair: Pair, scheme: LabelScheme, max_pixels: int) -> Preview:
    """Reads a pair in which either path may be empty, and either file damaged."""
    image, preview = None, Preview()
    with contextlib.suppress(BadFileError):
        image = decode_image(pair, max_pixels) if pair.image else None
    can_draw = image is not None or pair.annotation is None or not pair.annotation.needs_image
    with contextlib.suppress(BadFileError):
        if pair.mask and can_draw:
            mask = decode_mask(pair, max_pixels, image)
            preview.mask, preview.unknown = _classes(Mask(mask), scheme)
            if image is not None:
                image = aligned(pair, image, mask)
                check_sizes(pair, size_of(image), size_of(mask), scheme)
                preview.mask = resize_nearest(preview.mask, size_of(image))
    with contextlib.suppress(BadFileError):
        preview.image = None if image is None else clean_image(upright(image)).pixels
    return preview


def _classes(mask: Mask, scheme: LabelScheme) -> tuple[np.ndarray, np.ndarray | None]:
    """Returns the class indices, and where the mask holds labels that are no class."""
    try:
        return class_indices(mask, scheme)[0], None
    except BadFileError:
        summary = dataclasses.replace(mask.summary(examine=False), labels=(*mask.labels.tolist(),))
        table = [-1 if index is None else index for index in exact_indices(summary, scheme)]
        indices = mask.relabel(np.array(table, np.int32), scheme.ignore_index)
        return indices.clip(0), indices < 0
