"""Reads as much of a pair as can be shown, whatever is wrong with it."""

from __future__ import annotations

import contextlib
import dataclasses

import numpy as np

from tfrobust.corpus.decoders import decode_file
from tfrobust.corpus.decoders.raster import Raster, Refusal
from tfrobust.corpus.images import as_picture
from tfrobust.corpus.labels.masks import Mask
from tfrobust.corpus.labels.scheme import LabelScheme
from tfrobust.corpus.labels.to_classes import class_indices, exact_indices
from tfrobust.corpus.pairs import Pair
from tfrobust.corpus.reader import align, upright
from tfrobust.faults import FaultError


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

    def decoded(path: str) -> Raster | None:
        with contextlib.suppress(Refusal):
            return decode_file(path, max_pixels=max_pixels, page=pair.slice) if path else None
        return None

    image, mask, preview = decoded(pair.image), decoded(pair.mask), Preview()
    if image is not None and mask is not None:
        with contextlib.suppress(FaultError):
            image, mask = align(pair, image, mask)
    if image is not None:
        with contextlib.suppress(Refusal):
            preview.image = as_picture(upright(image)).pixels
    if mask is not None:
        with contextlib.suppress(Refusal):
            preview.mask, preview.unknown = _classes(Mask(upright(mask)), scheme)
    return preview


def _classes(mask: Mask, scheme: LabelScheme) -> tuple[np.ndarray, np.ndarray | None]:
    try:
        return class_indices(mask, scheme)[0], None
    except Refusal:
        summary = dataclasses.replace(mask.summary(examine=False), labels=(*mask.labels.tolist(),))
        table = [-1 if index is None else index for index in exact_indices(summary, scheme)]
        indices = mask.relabel(np.array(table, np.int32))
        return indices.clip(0), indices < 0
