"""The scores of single samples, and `samples.csv`."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Iterable, Sequence

import numpy as np

from tfrobust.core.storage.tables import as_cell, table_bytes
from tfrobust.faults import SampleId, printable

_COLUMNS = (
    *("image", "mask", "item", "split"),
    *("mean_iou", "pixel_accuracy", "suspicion", "labelled", "predicted"),
)
_FULL_WEIGHT_SHARE = 0.002
_FULL_WEIGHT_PIXELS = 32
_RESAMPLINGS = 1000
_MOST_RESAMPLED = 2000


@dataclasses.dataclass(frozen=True, kw_only=True, slots=True)
class SampleScore:
    """How one sample's prediction compares with its mask.

    Attributes:
        id: Which sample it is.
        split: Its split.
        totals: A row for each class in the mask or the prediction: its index, and its pixels that
            are in both, in the mask, and in the prediction.
        suspicion: From 0 to 1. The higher, the likelier that the mask is wrong.
        dispute: The labelled and the predicted class of the most disputed region, if there is one.
        lacks: The class whose absence from the mask is the chief cause of suspicion, if one is.
    """

    id: SampleId
    split: str
    totals: np.ndarray
    suspicion: float = 0.0
    dispute: tuple[int, int] | None = None
    lacks: int | None = None

    @classmethod
    def of(cls, sample: SampleId, split: str, confusion: np.ndarray) -> SampleScore:
        """Returns the scores that a sample's own confusion matrix gives."""
        sums = confusion.diagonal(), confusion.sum(axis=1), confusion.sum(axis=0)
        totals = np.stack([np.arange(len(confusion)), *sums], axis=1)
        return cls(id=sample, split=split, totals=totals[totals[:, 2:].any(axis=1)])

    @property
    def name(self) -> str:
        """Its image and its slice, or its position."""
        return str(self.id)

    @property
    def mean_iou(self) -> float | None:
        """The mean over the classes that are in the mask or the prediction."""
        return float(_ious(self.totals[:, 1:]).mean()) if self.totals.size else None

    @property
    def pixel_accuracy(self) -> float | None:
        """The share of the labelled pixels that are right."""
        return self.totals[:, 1].sum() / self.totals[:, 2].sum() if self.totals.size else None

    @property
    def weighted_iou(self) -> float:
        """The mean IoU in which a class of a few pixels hardly counts, so as to rank by."""
        if not self.totals.size:
            return 1.0
        _, right, labelled, predicted = self.totals.T
        enough = max(_FULL_WEIGHT_SHARE * labelled.sum(), _FULL_WEIGHT_PIXELS)
        weights = np.minimum((labelled + predicted - right) / enough, 1) ** 2
        return float(np.average(_ious(self.totals[:, 1:]), weights=weights))

    def dispute_in_words(self, names: Sequence[str]) -> str:
        """Returns a line such as `labelled Road, looks like Car`."""
        labelled, predicted = self.dispute or (None, None)
        if self.lacks is not None and self.lacks != predicted:
            return f"no {names[self.lacks]} is labelled, unlike in most masks"
        if labelled is None or predicted is None:
            return "not disputed"
        return f"labelled {names[labelled]}, looks like {names[predicted]}"


def samples_table(rows: Iterable[SampleScore], names: Sequence[str]) -> bytes:
    """Returns the content of `samples.csv`."""
    table: list[Sequence[object]] = [_COLUMNS]
    for row in rows:
        files = [as_cell(printable(path)) for path in (*row.id.files, "", "")[:2]]
        scores = (row.mean_iou, row.pixel_accuracy, row.suspicion)
        classes = [as_cell(printable(names[index])) for index in row.dispute or ()] or ["", ""]
        numbers = ["" if score is None else f"{score:.6f}" for score in scores]
        table.append([*files, row.id.item, row.split, *numbers, *classes])
    return table_bytes(table)


def class_ious(rows: Iterable[SampleScore], classes: int) -> np.ndarray:
    """Returns the IoU of each class over all `rows`, or NaN where their masks lack it."""
    totals = _summed(rows, classes)
    return np.where(totals[:, 1] > 0, _ious(totals), np.nan)


def independent_groups(rows: Sequence[SampleScore]) -> list[list[SampleScore]]:
    """Returns the rows of each file, since its slices are alike. Those of a lone file are apart."""
    files = collections.defaultdict(list)
    for row in rows:
        files[row.id.path or row.id.item].append(row)
    return list(files.values()) if len(files) > 1 else [[row] for row in rows]


def interval_of(rows: Sequence[SampleScore], classes: int) -> tuple[float, float] | None:
    """Returns a 95% interval of the mean IoU, by the bootstrap. Thousands of files need none."""
    groups = independent_groups(rows)
    if not 1 < len(groups) <= _MOST_RESAMPLED:
        return None
    totals = np.stack([_summed(group, classes) for group in groups]).astype(float)
    chances = np.full(len(groups), 1 / len(groups))
    draws = np.random.default_rng(0).multinomial(len(groups), chances, _RESAMPLINGS)
    drawn = np.tensordot(draws, totals, 1)
    means = _ious(drawn).sum(axis=1) / np.maximum(drawn.any(axis=2).sum(axis=1), 1)
    low, high = np.quantile(means, [0.025, 0.975]).tolist()
    return low, high


def _summed(rows: Iterable[SampleScore], classes: int) -> np.ndarray:
    totals = np.zeros((classes, 3), np.int64)
    for row in rows:
        totals[row.totals[:, 0]] += row.totals[:, 1:]
    return totals


def _ious(totals: np.ndarray) -> np.ndarray:
    right, labelled, predicted = np.moveaxis(totals, -1, 0)
    return right / np.maximum(labelled + predicted - right, 1)
