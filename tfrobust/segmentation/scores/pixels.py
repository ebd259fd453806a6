"""Scores for each class, from one confusion matrix."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from tfrobust.faults import UsageError
from tfrobust.segmentation.scores.labels import Labels

_PIXELS_AT_ONCE = 2**22


class ConfusionMatrix:
    """Counts pixels by true and predicted class, over any number of samples.

    Attributes:
        counts: A row for each true class and a column for each predicted one.
        latest: The same for the last sample alone.
        samples: How many masks have been added.
    """

    def __init__(self, class_names: Sequence[str], *, ignore_index: int | None = None) -> None:
        self._names = list(class_names)
        self._ignore_index = ignore_index
        self.counts = np.zeros((len(self._names),) * 2, np.int64)
        self.latest = self.counts.copy()
        self.samples = 0

    def add(self, mask: np.ndarray, predicted: np.ndarray) -> float | None:
        """Counts one sample's (H, W) class numbers, and returns that sample's own mean IoU."""
        if mask.shape != predicted.shape:
            raise UsageError(f"A mask of shape {mask.shape} has a prediction of {predicted.shape}.")
        classes = len(self._names)
        counts = np.zeros_like(self.counts)
        mask, predicted = mask.reshape(-1), predicted.reshape(-1)
        for start in range(0, mask.size, _PIXELS_AT_ONCE):
            pair = np.stack([each[start : start + _PIXELS_AT_ONCE] for each in (mask, predicted)])
            if self._ignore_index is not None:
                pair = pair[:, pair[0] != self._ignore_index]
            strays = pair[(pair < 0) | (pair >= classes)]
            if strays.size:
                raise UsageError(f"The label {strays[0]} is not one of the {classes} classes.")
            cells = pair[0].astype(np.intp) * classes + pair[1].astype(np.intp)
            counts += np.bincount(cells, minlength=classes**2).reshape(classes, classes)
        self.counts += counts
        self.latest = counts
        self.samples += 1
        return _mean_iou(counts)

    def to_metrics(self, *, dropped: int = 0) -> dict[str, Any]:
        """Returns the document that `metrics.json` holds."""
        per_class = zip(self._names, *_totals(self.counts), strict=True)
        total = int(self.counts.sum())
        return {
            "version": 1,
            "mean_iou": _mean_iou(self.counts),
            "pixel_accuracy": int(self.counts.trace()) / total if total else None,
            "samples": self.samples,
            "dropped": dropped,
            "confusion_matrix": self.counts.tolist(),
            "classes": [{"name": name, **class_scores(*totals)} for name, *totals in per_class],
        }


class PixelScorer(ConfusionMatrix):
    """Scores the results of a task. This one compares only the class of each pixel."""

    def score(self, truth: Labels, result: Labels) -> None:
        """Counts one sample."""
        self.add(truth.classes, result.classes)

    def logs(self) -> dict[str, float | None]:
        """Returns the scores that each validation reports."""
        metrics = self.to_metrics()
        return {name: metrics[name] for name in ("mean_iou", "pixel_accuracy")}

    def merge(self, other: Any) -> None:
        """Adds what another scorer of the same kind has counted."""
        self.counts += other.counts
        self.samples += other.samples


def _totals(counts: np.ndarray) -> tuple[list[int], list[int], list[int]]:
    """Returns each class's pixels: those predicted rightly, in the masks, and predicted."""
    return counts.diagonal().tolist(), counts.sum(axis=1).tolist(), counts.sum(axis=0).tolist()


def class_scores(right: int, actual: int, predicted: int) -> dict[str, float | None]:
    """Returns a class's scores from its pixels: those found, those labelled and those predicted."""
    if not actual + predicted:
        return dict.fromkeys(("iou", "precision", "recall", "f1"))
    return {
        "iou": right / (actual + predicted - right),
        "precision": right / max(predicted, 1),
        "recall": right / max(actual, 1),
        "f1": 2 * right / (actual + predicted),
    }


def _mean_iou(counts: np.ndarray) -> float | None:
    scores = [class_scores(*totals)["iou"] for totals in zip(*_totals(counts), strict=True)]
    present = [score for score in scores if score is not None]
    return sum(present) / len(present) if present else None
