"""Scores the samples of a job one by one, all of them or as many as there is time for."""

from __future__ import annotations

import collections
import math
import time
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import numpy as np

from tfrobust.core.storage import original_path
from tfrobust.core.training.sample_results import key_of
from tfrobust.faults import Accountant, SampleId, counted, say
from tfrobust.segmentation.data import Pair
from tfrobust.segmentation.data.splits.holdout import name_hash
from tfrobust.segmentation.learner.callbacks.run_clock import RunClock
from tfrobust.segmentation.learner.cases import CaseScorer
from tfrobust.segmentation.learner.data import Data
from tfrobust.segmentation.learner.scoring import TiledScoring
from tfrobust.segmentation.predict.predictor import Predictor
from tfrobust.segmentation.predict.tiling import Block
from tfrobust.segmentation.reports.examples import Example
from tfrobust.segmentation.reports.review import Reviewer
from tfrobust.segmentation.reports.wrong_masks import Disputes
from tfrobust.segmentation.scores.cases import summary_of
from tfrobust.segmentation.tasks import Labels

_SHARE_OF_THE_RUN = 1 / 6
_LEAST_SECONDS = 100
_SECONDS_BETWEEN_LINES = 30


class SampleScoring(TiledScoring):
    """Scores a split, in an order that is unrelated to the names, and shows it to a reviewer.

    The slices of a volume stay in order if they are predicted together or scored as `cases`.
    """

    def __init__(
        self,
        predictor: Predictor,
        data: Data,
        split: str,
        reviewer: Reviewer,
        metrics: Sequence[keras.Metric],
        cases: CaseScorer | None,
    ) -> None:
        super().__init__(predictor, data, split, metrics=metrics)
        self._reviewer, self._cases = reviewer, cases
        self._pairs.sort(key=lambda pair: name_hash(f"order {pair.name} {pair.slice}"))
        if cases or predictor.takes_volumes:
            self._pairs.sort(key=lambda p: (name_hash(f"order {p.name}"), p.image, p.slice or 0))

    def _scored(
        self,
        sample: SampleId,
        image: np.ndarray,
        truth: Labels,
        result: Labels,
        spacing: np.ndarray,
    ) -> None:
        paths, pair = tuple(map(original_path, sample.files)), self._pair_of.get(sample)
        example = Example.of(str(key_of(sample)), image, truth.classes, result.classes)
        if matching := getattr(self.scorer, "matching", None):
            example = example.with_objects(truth, result, matching)
        self._reviewer.add(
            SampleId(next(iter(paths), None), sample.item, paths[1:]),
            pair.split if pair else self._split,
            image,
            example,
            self.scorer.latest,
            self._disputes,
        )
        if self._cases is not None:
            self._cases.add(pair or Pair("", str(sample), ""), image, truth, result, spacing)

    def _logits(self, sample: SampleId, image: np.ndarray, truth: Labels) -> Iterator[Block]:
        self._disputes = Disputes(truth.classes, self._data.profile.scheme.num_classes)
        for rows, columns, logits in super()._logits(sample, image, truth):
            own = self._task.class_logits(logits, truth.at((rows, columns)))
            self._disputes.add(rows, columns, own)
            yield rows, columns, logits


class Reviewing:
    """Feeds one reviewer with the splits of a job.

    Attributes:
        reviewer: What has seen the samples.
        is_cut_short: Whether time ran out before some split's end.
        scorer: What has counted the last split that was scored in full.
    """

    def __init__(self, predictor: Predictor, data: Data, ranked_split: str | None = None) -> None:
        self.reviewer = Reviewer(data.profile.scheme.num_classes, ranked_split)
        self.is_cut_short = False
        self._predictor, self._data = predictor, data

    def score(
        self,
        split: str,
        accountant: Accountant,
        own: Sequence[keras.Metric],
        cases: CaseScorer | None = None,
    ) -> dict[str, Any]:
        """Goes over all of a split, and returns its metrics: the user's `own` and `cases` too."""
        scoring = self._scoring(split, own, cases)
        metrics, self.scorer = scoring.score(accountant).metrics, scoring.scorer
        if cases is None:
            return metrics
        cases.finish()
        return {**metrics, "cases": summary_of(cases.rows)}

    def go_over(
        self, splits: Sequence[str], accountant: Accountant, seconds: float = math.inf
    ) -> None:
        """Goes over those of `splits` that exist. Each gets an equal part of the time left."""
        present = collections.deque(filter(self._data.has, splits))
        said = time.monotonic()
        end = said + seconds
        while present:
            deadline = time.monotonic() + (end - time.monotonic()) / len(present)
            split = present.popleft()
            total = None if split in self._data.datasets else len(self._data.pairs(split))
            for done, _ in enumerate(self._scoring(split).predictions(accountant), 1):
                now = time.monotonic()
                if now > deadline and done != total:
                    self.is_cut_short = True
                    break
                if now - said > _SECONDS_BETWEEN_LINES:
                    said = now
                    say(
                        f"Scoring the {split} samples: {done:,}"
                        + f" of {total or 0:,}" * bool(total)
                    )

    def coverage(self, scored: int) -> str:
        """Says how many samples have a row, and how to get the rest."""
        if not self.is_cut_short:
            return f"{counted(scored, 'sample')}, the most suspicious first"
        if self._data.datasets:
            return f"the {scored:,} samples that there was time for. Learner.validate scores all"
        total = len(self._data.pairs("all"))
        return (
            f"{scored:,} of {total:,} samples ({scored / total:.0%}), for want of time. "
            "tfrobust evaluate RUN --samples FILE.csv scores all"
        )

    def _scoring(
        self, split: str, own: Sequence[keras.Metric] = (), cases: CaseScorer | None = None
    ) -> SampleScoring:
        return SampleScoring(self._predictor, self._data, split, self.reviewer, own, cases)


def time_to_review(clock: RunClock) -> float:
    """Returns how long the end of a run may spend on single samples."""
    if clock.budget:
        return clock.seconds_of_grace()
    return max(_SHARE_OF_THE_RUN * clock.seconds, _LEAST_SECONDS)
