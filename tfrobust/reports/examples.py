"""A sample and its prediction, small enough to keep and to show."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import numpy as np

from tfrobust.corpus.pictures import coloured, displayable
from tfrobust.corpus.resizing import resize_nearest

Colours = Sequence[tuple[int, int, int]]

_LONGEST_SIDE = 384
_GAP = 4


@dataclasses.dataclass(frozen=True)
class Example:
    """An 8-bit RGB picture, its classes, and perhaps the predicted ones with their mean IoU."""

    name: str
    picture: np.ndarray
    mask: np.ndarray
    predicted: np.ndarray | None = None
    score: float | None = None

    @classmethod
    def of(
        cls,
        name: str,
        image: np.ndarray,
        mask: np.ndarray,
        predicted: np.ndarray | None = None,
        score: float | None = None,
    ) -> Example:
        """Returns a small copy of a sample of any size and depth."""
        shrink = max(max(mask.shape) / _LONGEST_SIDE, 1)
        size = max(round(mask.shape[0] / shrink), 1), max(round(mask.shape[1] / shrink), 1)
        labels = resize_nearest(mask, size).astype(np.int32)
        return cls(
            name,
            displayable(np.nan_to_num(resize_nearest(image, size), posinf=0, neginf=0)),
            np.where(labels < 0, np.iinfo(np.int32).max, labels),
            None if predicted is None else resize_nearest(predicted, size),
            score,
        )

    def panels(self, colours: Colours) -> list[np.ndarray]:
        """Returns the picture, the mask, and the prediction if there is one."""
        masks = [self.mask] if self.predicted is None else [self.mask, self.predicted]
        return [self.picture, *(coloured(each, colours) for each in masks)]

    def strip(self, colours: Colours) -> np.ndarray:
        """Returns the panels side by side."""
        margins = (0, 0), (0, _GAP), (0, 0)
        spaced = [np.pad(each, margins, constant_values=128) for each in self.panels(colours)]
        return np.hstack(spaced)[:, :-_GAP]
