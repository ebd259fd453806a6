"""All that is known of a finished run, for its findings and its page."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

from tfrobust.faults import Fault
from tfrobust.segmentation.data.labels.scheme import FIRST_TINT
from tfrobust.segmentation.data.survey.task_hints import BetterTask
from tfrobust.segmentation.reports.examples import Colours, Example
from tfrobust.segmentation.reports.planes import ShownCase
from tfrobust.segmentation.reports.review import Review
from tfrobust.segmentation.scores.samples import SampleScore, interval_of

_BACKGROUND_SHARE = 0.4


@dataclasses.dataclass(frozen=True, kw_only=True)
class RunFacts:
    """A finished run.

    Attributes:
        name: The run's folder.
        config: The text of `config.toml`.
        measured_in: `epochs` or `minutes`.
        lines: The layout, labels and splits of the data, in words.
        names: The name of each class.
        colours: The colour of each class.
        tints: The same, to lay over images. Black leaves an image as it is.
        class_pixels: The pixels of each class in the training masks.
        usable: How many samples had no error.
        metrics: The document of `metrics.json`.
        rows: The lines of `history.csv`.
        points: The step, loss and learning rate, a few steps apart.
        faults: The log.
        restarts: The step and the cause of each restart by the supervisor.
        resumes: The steps from which training went on, after any kind of stop.
        samples: Augmented training samples.
        review: The samples, one by one.
        coverage: How many of them were scored, in a sentence.
        better_task: The task that would keep what this run loses of the labels, if any.
        worst_cases: The volumes with the lowest Dice.
    """

    name: str
    config: str
    measured_in: str
    lines: Sequence[str]
    names: list[str]
    colours: Colours
    tints: Colours
    class_pixels: Sequence[int]
    usable: int
    metrics: Mapping[str, Any]
    rows: Sequence[Mapping[str, float]]
    points: Sequence[Sequence[float]]
    faults: Sequence[Fault]
    restarts: Sequence[tuple[int, str]]
    resumes: Sequence[int]
    samples: Sequence[Example]
    review: Review
    coverage: str
    better_task: BetterTask | None = None
    worst_cases: Sequence[ShownCase] = ()

    @property
    def overlay_colours(self) -> Colours:
        """The `tints`, in which a class known only as 0 is no background unless it is common."""
        is_rare = self.class_pixels[0] < _BACKGROUND_SHARE * sum(self.class_pixels)
        is_class = self.names[0] == "class 0" and is_rare and not any(self.tints[0])
        return [FIRST_TINT, *self.tints[1:]] if is_class else self.tints

    @property
    def validated(self) -> list[Mapping[str, float]]:
        """The `rows` that have a validation score."""
        return [row for row in self.rows if math.isfinite(row.get("val_mean_iou", math.nan))]

    @property
    def scored(self) -> list[SampleScore]:
        """The samples that `metrics` rests on, or none if there was no time to review them all."""
        rows = self.review.of_split(self.metrics["split"])
        return rows if len(rows) >= self.metrics["samples"] else []

    @functools.cached_property
    def interval(self) -> tuple[float, float] | None:
        """The 95% interval of the mean IoU, if it can be had."""
        if len(self.metrics["classes"]) != len(self.names):  # Overlapping classes are scored apart.
            return None
        return interval_of(self.scored, len(self.names))
