"""Scores for classes that may overlap, each counted apart from the others."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from tfrobust.segmentation.scores.labels import Labels
from tfrobust.segmentation.scores.pixels import PixelScorer, class_scores


class OverlapScorer(PixelScorer):
    """Compares the bits of each class. A pixel is accurate if all its bits are right."""

    def __init__(self, class_names: Sequence[str], *, ignore_index: int) -> None:
        super().__init__(class_names, ignore_index=ignore_index)
        self._totals = np.zeros((len(class_names) - 1, 3), np.int64)
        self._accurate = 0

    def score(self, truth: Labels, result: Labels) -> None:
        super().score(truth, result)
        assert truth.detail is not None and result.detail is not None
        counted = truth.classes != self._ignore_index
        actual, predicted = truth.detail[counted], result.detail[counted]
        self._accurate += int(np.count_nonzero(actual == predicted))
        for bit, totals in enumerate(self._totals):
            sides = actual & predicted, actual, predicted
            totals += [np.count_nonzero(each & 1 << bit) for each in sides]

    def merge(self, other: Any) -> None:
        super().merge(other)
        self._totals += other._totals
        self._accurate += other._accurate

    def to_metrics(self, *, dropped: int = 0) -> dict[str, Any]:
        rows = zip(self._names[1:], self._totals.tolist(), strict=True)
        classes: list[Any] = [{"name": name, **class_scores(*totals)} for name, totals in rows]
        present = [each["iou"] for each in classes if each["iou"] is not None]
        pixels = int(self.counts.sum())
        return super().to_metrics(dropped=dropped) | {
            "mean_iou": sum(present) / len(present) if present else None,
            "pixel_accuracy": self._accurate / pixels if pixels else None,
            "classes": classes,
        }
