"""A sample and its prediction, small enough to keep and to show."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import numpy as np
from scipy import ndimage

from tfrobust.segmentation.data.images.display import coloured, displayable, outlined, overlay
from tfrobust.segmentation.data.images.resizing import resize_nearest
from tfrobust.segmentation.data.labels.colours import Colour
from tfrobust.segmentation.scores.labels import Labels
from tfrobust.segmentation.scores.objects import MISTAKES, Matching

Colours = Sequence[Colour]

_LONGEST_SIDE = 384
_GAP = 4
_DIMMED = 0.45
_DISPUTED = (255, 40, 200)
_WRONG, _MISSED, _EXTRA = (255, 60, 50), (40, 170, 255), (255, 160, 0)

OBJECT_LEGEND = [("merged", _WRONG), ("split", _DISPUTED), ("missed", _MISSED), ("extra", _EXTRA)]


@dataclasses.dataclass(frozen=True)
class Example:
    """An 8-bit RGB picture, its classes, and perhaps the predicted ones and a marked region.

    With objects, it has the true and the predicted numbers, and the kind of each mistake from 1.
    """

    name: str
    picture: np.ndarray
    mask: np.ndarray
    predicted: np.ndarray | None = None
    region: np.ndarray | None = None
    objects: tuple[np.ndarray, np.ndarray, np.ndarray] | None = None

    @classmethod
    def of(
        cls,
        name: str,
        image: np.ndarray,
        mask: np.ndarray,
        predicted: np.ndarray | None = None,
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
        )

    def with_objects(self, truth: Labels, result: Labels, matching: Matching) -> Example:
        """Returns a copy that outlines objects, and marks each kind of mistake."""
        assert truth.detail is not None and result.detail is not None
        actual, predicted = (
            resize_nearest(e, self.mask.shape) for e in (truth.detail, result.detail)
        )
        kinds = np.zeros(actual.shape, np.uint8)
        for number, name in enumerate(MISTAKES, 1):
            side = predicted if name in ("merges", "extra") else actual
            kinds[np.isin(side, getattr(matching, name))] = number
        return dataclasses.replace(self, objects=(actual, predicted, kinds))

    def marking(self, region: np.ndarray) -> Example:
        """Returns a copy that marks a region, which is given at any scale."""
        return dataclasses.replace(self, region=resize_nearest(region, self.mask.shape))

    def panels(self, colours: Colours) -> list[np.ndarray]:
        """Returns the picture, the mask, and the prediction if there is one."""
        masks = [self.mask] if self.predicted is None else [self.mask, self.predicted]
        return [self.picture, *(coloured(each, colours) for each in masks)]

    def strip(self, colours: Colours) -> np.ndarray:
        """Returns the panels side by side."""
        margins = (0, 0), (0, _GAP), (0, 0)
        spaced = [np.pad(each, margins, constant_values=128) for each in self.panels(colours)]
        return np.hstack(spaced)[:, :-_GAP]

    def overlays(self, colours: Colours) -> dict[str, np.ndarray]:
        """Returns by title the picture, both masks over it, and its region or else its errors."""
        assert self.predicted is not None
        panels = {
            "Image": self.picture,
            "Mask": overlay(self.picture, self.mask, colours),
            "Prediction": overlay(self.picture, self.predicted, colours),
        }
        drawn = (self.picture.mean(axis=-1, keepdims=True) * _DIMMED).astype(np.uint8).repeat(3, -1)
        if self.region is not None:
            drawn[ndimage.binary_dilation(self.region, iterations=2)] = _DISPUTED
            drawn[self.region] = self.picture[self.region]
            return panels | {"Disputed": drawn}
        if self.objects is not None:
            actual, predicted, kinds = self.objects
            drawn[kinds > 0] = coloured(kinds[kinds > 0] - 1, [c for _, c in OBJECT_LEGEND])
            return panels | {
                "Mask": outlined(panels["Mask"], actual),
                "Prediction": outlined(panels["Prediction"], predicted),
                "Errors": drawn,
            }
        is_wrong = (self.mask != self.predicted) & (self.mask < len(colours))
        drawn[is_wrong] = _WRONG if len(colours) > 2 else _MISSED
        if len(colours) == 2:
            drawn[is_wrong & (self.predicted == 1)] = _EXTRA
        return panels | {"Errors": drawn}

    def classes_shown(self, count: int) -> list[int]:
        """Returns the classes of the mask and the prediction, the largest first."""
        both = np.concatenate([self.mask, self.mask if self.predicted is None else self.predicted])
        pixels = np.bincount(both[both < count], minlength=count)
        return sorted(np.flatnonzero(pixels).tolist(), key=lambda index: -pixels[index])


def error_legend(names: Sequence[str]) -> list[tuple[str, Colour]]:
    """Returns what each colour of the `Errors` panel means."""
    if len(names) == 2:
        return [(f"{names[1]} that was missed", _MISSED), (f"wrongly taken for {names[1]}", _EXTRA)]
    return [("predicted as another class than the mask's", _WRONG)]
