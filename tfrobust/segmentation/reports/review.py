"""Gathers what single samples show: their scores, wrong masks, leaks and pictures."""

from __future__ import annotations

import dataclasses

import numpy as np

from tfrobust.faults import SampleId
from tfrobust.segmentation.data.images.near_duplicates import near_copies, sketch_of
from tfrobust.segmentation.reports.examples import Example
from tfrobust.segmentation.reports.wrong_masks import Disputes, Evidence, Judgement, Norms
from tfrobust.segmentation.scores.samples import SampleScore

_SUSPECTS_SHOWN = 8
_EXTREMES_SHOWN = 4
# The ranking shifts as samples come, so more pictures are kept than will be shown.
_SUSPECTS_KEPT = 64
_GROWTH = 1.25

Shown = tuple[SampleScore, Example]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Review:
    """The samples of a run, one by one.

    Attributes:
        rows: Each sample that was scored, the most suspicious first.
        suspects: The first of them, with their disputed regions.
        worst: The worst predictions of the split that the run is scored on, worst first.
        best: The best ones, best first.
        leaks: Each held-out sample whose picture is nearly that of another split's, and that one.
    """

    rows: list[SampleScore]
    suspects: list[Shown]
    worst: list[Shown]
    best: list[Shown]
    leaks: list[tuple[SampleScore, SampleScore]]

    def of_split(self, split: str) -> list[SampleScore]:
        """Returns the rows of one split."""
        return [row for row in self.rows if row.split == split]


class Reviewer:
    """Takes the predictions of a model one at a time, and keeps little of each.

    Args:
        classes: How many there are.
        ranked_split: The split whose best and worst predictions are kept.
    """

    def __init__(self, classes: int, ranked_split: str | None = None) -> None:
        self._classes, self._ranked_split = classes, ranked_split
        self._rows: list[SampleScore] = []
        self._evidence: list[Evidence] = []
        self._sketches: list[bytes] = []
        self._ranked: list[Shown] = []
        self._candidates: dict[int, tuple[Example, Disputes]] = {}
        self._norms, self._normed = Norms([], [], classes), 0

    def add(
        self,
        sample: SampleId,
        split: str,
        image: np.ndarray,
        example: Example,
        confusion: np.ndarray,
        disputes: Disputes,
    ) -> None:
        """Takes one sample, with its own confusion matrix."""
        row = SampleScore.of(sample, split, confusion)
        self._candidates[len(self._rows)] = example, disputes
        self._rows.append(row)
        self._evidence.append(disputes.evidence())
        self._sketches.append(sketch_of(image))
        if split == self._ranked_split:
            self._ranked.append((row, example))
            self._ranked.sort(key=lambda each: (each[0].weighted_iou, -len(each[0].totals)))
            del self._ranked[_EXTREMES_SHOWN:-_EXTREMES_SHOWN]
        if len(self._candidates) >= 2 * _SUSPECTS_KEPT:
            if len(self._rows) >= _GROWTH * self._normed:
                self._renew_norms()
            kept = sorted(self._candidates, key=lambda n: -self._judge(n).suspicion)
            self._candidates = {n: self._candidates[n] for n in kept[:_SUSPECTS_KEPT]}

    def review(self) -> Review:
        """Judges every sample against all the others."""
        self._renew_norms()
        rows = [
            dataclasses.replace(row, **self._judge(number)._asdict())
            for number, row in enumerate(self._rows)
        ]
        order = sorted(range(len(rows)), key=lambda n: (-rows[n].suspicion, rows[n].name))
        suspects: list[Shown] = []
        for number in (n for n in order if n in self._candidates):
            example, disputes = self._candidates[number]
            if (dispute := rows[number].dispute) and len(suspects) < _SUSPECTS_SHOWN:
                suspects.append((rows[number], example.marking(disputes.region(*dispute))))
        files = [row.id.path or (row.split, row.id.item) for row in rows]
        copies = near_copies(self._sketches, [row.split for row in rows], files)
        half = (len(self._ranked) + 1) // 2
        return Review(
            rows=[rows[number] for number in order],
            suspects=suspects,
            worst=self._ranked[:half],
            best=self._ranked[half:][::-1],
            leaks=[(rows[a], rows[b]) for a, b in copies.items() if rows[a].split != rows[b].split],
        )

    def _renew_norms(self) -> None:
        self._norms = Norms(self._evidence, [row.split for row in self._rows], self._classes)
        self._normed = len(self._rows)

    def _judge(self, number: int) -> Judgement:
        return self._norms.judge(self._evidence[number], self._rows[number].split)
