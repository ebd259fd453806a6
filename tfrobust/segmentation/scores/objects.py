"""Scores for objects: F1 over IoU thresholds, the error of the count, and the kinds of mistake."""

from __future__ import annotations

import collections
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tfrobust.segmentation.scores.labels import Labels
from tfrobust.segmentation.scores.pixels import PixelScorer

THRESHOLDS = np.arange(50, 91, 5) / 100
MISTAKES = ("merges", "splits", "missed", "extra")


class Matching(NamedTuple):
    """How the objects of one image compare.

    Attributes:
        ious: The IoU of each two that overlap by half or more and are of one class.
        merges: The predicted objects that hold most of several labelled ones.
        splits: The labelled objects that hold most of several predicted ones.
        missed: The other labelled objects that match none.
        extra: The other predicted objects that match none.
    """

    labelled: int
    predicted: int
    ious: np.ndarray
    merges: np.ndarray
    splits: np.ndarray
    missed: np.ndarray
    extra: np.ndarray


def match_objects(truth: Labels, result: Labels, ignore_index: int | None) -> Matching:
    """Matches the objects of one image. One that lies mostly on ignored pixels does not count."""
    assert truth.detail is not None and result.detail is not None
    either = (truth.detail > 0) | (result.detail > 0)
    actual, predicted = (
        truth.detail[either].astype(np.int64),
        result.detail[either].astype(np.int64),
    )
    ignored, span = truth.classes[either] == ignore_index, int(predicted.max(initial=0)) + 1
    is_void = np.bincount(predicted, ignored, span) * 2 > np.bincount(predicted, minlength=span)
    predicted[ignored | is_void[predicted]] = 0
    sizes = np.bincount(actual, minlength=1), np.bincount(predicted, minlength=span)
    pairs, first, shared = np.unique(
        actual * span + predicted, return_index=True, return_counts=True
    )
    a, b = np.divmod(pairs, span)
    both = (a > 0) & (b > 0)
    ious = shared / (sizes[0][a] + sizes[1][b] - shared).clip(1)
    agree = (truth.classes[either] == result.classes[either])[first]
    is_match = both & agree & (ious > 0.5 - 1e-9)
    # Two halves of one object both reach 0.5, and only the first is its match.
    for side in a, b:
        places = np.flatnonzero(is_match)
        is_match[np.delete(places, np.unique(side[places], return_index=True)[1])] = False
    in_b, in_a = both & (shared * 2 > sizes[0][a]), both & (shared * 2 > sizes[1][b])
    merges, splits = (np.flatnonzero(np.bincount(each) > 1) for each in (b[in_b], a[in_a]))
    explained = is_match | (in_b & np.isin(b, merges)) | (in_a & np.isin(a, splits))
    labelled, found = (np.flatnonzero(each[1:]) + 1 for each in sizes)
    missed, extra = np.setdiff1d(labelled, a[explained]), np.setdiff1d(found, b[explained])
    return Matching(len(labelled), len(found), ious[is_match], merges, splits, missed, extra)


class ObjectScorer(PixelScorer):
    """Adds the scores of objects, pooled over all images, to those of pixels.

    Attributes:
        matching: How the objects of the last sample compare.
    """

    def __init__(self, class_names: Sequence[str], *, ignore_index: int) -> None:
        super().__init__(class_names, ignore_index=ignore_index)
        self._matched = np.zeros(len(THRESHOLDS), np.int64)
        self._tally: collections.Counter[str] = collections.Counter()

    def score(self, truth: Labels, result: Labels) -> None:
        super().score(truth, result)
        self.matching = found = match_objects(truth, result, self._ignore_index)
        self._matched += (found.ious[:, None] > THRESHOLDS - 1e-9).sum(axis=0)
        self._tally.update({kind: len(getattr(found, kind)) for kind in MISTAKES})
        self._tally.update(labelled=found.labelled, predicted=found.predicted)

    def merge(self, other: Any) -> None:
        super().merge(other)
        self._matched += other._matched
        self._tally.update(other._tally)

    def logs(self) -> dict[str, float | None]:
        return super().logs() | {"object_f1": self.to_metrics()["objects"]["f1"] or 0.0}

    def to_metrics(self, *, dropped: int = 0) -> dict[str, Any]:
        labelled, predicted = self._tally["labelled"], self._tally["predicted"]
        scores = (2 * self._matched / max(labelled + predicted, 1)).tolist()
        objects = {
            "f1": sum(scores) / len(scores) if labelled + predicted else None,
            "f1_by_iou": {f"{t:.2f}": score for t, score in zip(THRESHOLDS, scores, strict=True)},
            "count_error": predicted / labelled - 1 if labelled else None,
            **{key: self._tally[key] for key in ("labelled", "predicted", *MISTAKES)},
        }
        return super().to_metrics(dropped=dropped) | {"objects": objects}
