"""Finds images whose values are far outside those of the rest."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from tfrobust.faults import Fault
from tfrobust.segmentation.data import ImageFormat, PairReport

_FEWEST_IMAGES = 3
_FAR_IN_BULK = 20
_FAR_IN_ONE_PIXEL = 1000  # A hot pixel in a dim 16-bit image stays below this.


def find_outliers(verdicts: list[PairReport], image_format: ImageFormat) -> Iterator[Fault]:
    """Yields a warning for each image in other units, or with a fill value that has no tag.

    The measure is the greatest value that a bright image of the set reaches, so that an image
    which is merely dark or bright is no outlier. Nor can an 8-bit image be one.
    """
    if image_format.dtype == "uint8" or image_format.per_volume:
        return
    images = [
        (each.pair, facts)
        for each in verdicts
        if (facts := each.found.image) and facts.dtype == image_format.dtype
    ]
    peaks = [
        max(-facts.lowest, facts.highest) for _, facts in images if facts.lowest < facts.highest
    ]
    if len(peaks) < _FEWEST_IMAGES:
        return
    usual = float(np.quantile(peaks, 0.75, method="lower"))
    for pair, facts in images:
        bulk, peak = abs(facts.mean) + facts.std, max(-facts.lowest, facts.highest)
        if bulk > _FAR_IN_BULK * usual or peak > _FAR_IN_ONE_PIXEL * usual:
            span = f"{facts.lowest:.4g} to {facts.highest:.4g}"
            message = f"its values run from {span}, and most images stay within {usual:.4g} of 0"
            yield Fault(code="outlier", severity="warning", stage="check", message=message).of(
                pair.id
            )
