"""All that is known of a finished run, for its findings and its page."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

from tfrobust.faults import Fault
from tfrobust.segmentation.reports.examples import Colours, Example
from tfrobust.segmentation.reports.review import Review
from tfrobust.segmentation.scores.samples import SampleScore, interval_of


@dataclasses.dataclass(frozen=True, kw_only=True)
class RunFacts:
    """A finished run.

    Attributes:
        name: The run's folder.
        config: The text of `config.toml`.
        measured_in: `epochs` or `minutes`.
        lines: The layout, labels and splits of the data, in words.
        colours: The colour of each class.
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
    """

    name: str
    config: str
    measured_in: str
    lines: Sequence[str]
    colours: Colours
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

    @property
    def names(self) -> list[str]:
        """The name of each class."""
        return [each["name"] for each in self.metrics["classes"]]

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
        return interval_of(self.scored, len(self.names))
