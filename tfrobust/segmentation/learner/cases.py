"""Gathers the slices of each case as they are predicted, and scores the case once it is whole."""

from __future__ import annotations

import numpy as np

from tfrobust.core.liveness import watch
from tfrobust.core.storage import original_path
from tfrobust.segmentation.data import Pair
from tfrobust.segmentation.reports.planes import ShownCase, three_planes
from tfrobust.segmentation.scores.cases import CaseScore, mean_and_spread, score_class
from tfrobust.segmentation.tasks import Labels, Task

_WORST_SHOWN = 4


class CaseScorer:
    """Takes the slices of one volume after another, or images.

    Attributes:
        rows: The scores of each case and foreground class so far.
        worst: The volumes with the lowest Dice, worst first.
    """

    def __init__(self, task: Task) -> None:
        self.rows: list[CaseScore] = []
        self.worst: list[ShownCase] = []
        self._task = task
        self._slices: dict[int, tuple[np.ndarray, Labels, Labels]] = {}
        self._pair: Pair | None = None
        self._spacing: tuple[float, ...] = ()

    def add(
        self, pair: Pair, image: np.ndarray, truth: Labels, result: Labels, spacing: np.ndarray
    ) -> None:
        """Takes one image or slice. A `spacing` of 0 is not known."""
        if self._pair is not None and (pair.slice is None or pair.image != self._pair.image):
            self.finish()
        self._pair, self._spacing = pair, tuple(spacing.tolist()) if spacing.all() else ()
        self._slices[pair.slice or 0] = image[..., :1].copy(), truth, result

    def finish(self) -> None:
        """Scores the case under way. Ignored pixels and lost slices count on neither side."""
        pair, task, slices = self._pair, self._task, self._slices
        if pair is None:
            return
        self._pair, self._slices = None, {}
        image, truth, result = next(iter(slices.values()))
        if pair.slice is not None and len({each[0].shape for each in slices.values()}) == 1:
            blank = np.zeros_like(image), truth.map(np.zeros_like), result.map(np.zeros_like)
            images, truths, results = zip(
                *(slices.get(n, blank) for n in range(max(slices) + 1)), strict=True
            )
            image, truth, result = np.stack(images), Labels.stacked(truths), Labels.stacked(results)
        counted = truth.classes != task.scheme.ignore_index
        spacing = self._spacing[-counted.ndim :] or (1.0,) * counted.ndim
        name = original_path(pair.image) + (f"#{pair.block.number:02}" if pair.block else "")
        rows = []
        for index in task.foreground:
            actual, predicted = (task.area_of(each, index) & counted for each in (truth, result))
            dice, hd95, labelled, found = score_class(actual, predicted, spacing)
            unit, kind = "mm" if self._spacing else "pixels", task.scheme.names[index]
            rows.append(CaseScore(name, kind, dice, hd95, unit, labelled, found, pair.split))
            watch.beat()
        self.rows += rows
        mean, _ = mean_and_spread(row.dice for row in rows)
        is_among_worst = len(self.worst) < _WORST_SHOWN or (mean or 0) < self.worst[-1].dice
        if counted.ndim == 3 and mean is not None and is_among_worst:
            views = three_planes(
                image, truth.classes, result.classes, spacing, task.scheme.ignore_index
            )
            self.worst = sorted([*self.worst, ShownCase(mean, rows, views)], key=lambda e: e.dice)
            del self.worst[_WORST_SHOWN:]
