"""A volume and its prediction in three planes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tfrobust.segmentation.data.images.resizing import resize_nearest
from tfrobust.segmentation.reports.examples import Example
from tfrobust.segmentation.scores.cases import CaseScore

_SIDE = 240


class ShownCase(NamedTuple):
    """A case's mean Dice, its score for each class, and its three planes."""

    dice: float
    rows: Sequence[CaseScore]
    views: Sequence[Example]


def three_planes(
    image: np.ndarray,
    mask: np.ndarray,
    predicted: np.ndarray,
    spacing: Sequence[float],
    ignore_index: int,
) -> list[Example]:
    """Returns, along each axis, the plane with the most wrong voxels, in its true proportions."""
    wrong = (mask != predicted) & (mask != ignore_index)
    wrong = wrong if wrong.any() else mask > 0
    extent, views = np.multiply(mask.shape, spacing), []
    for axis, name in enumerate(("slice", "row", "column")):
        others = [each for each in range(3) if each != axis]
        at = int(wrong.sum(axis=tuple(others)).argmax())
        size = np.ceil(extent[others] * _SIDE / extent.max()).astype(int).tolist()
        planes = (resize_nearest(each.take(at, axis), size) for each in (image, mask, predicted))
        # A scanner's y and z point up in a viewer.
        views.append(
            Example.of(f"{name} {at}", *(p[::-1] if axis else np.rot90(p) for p in planes))
        )
    return views
