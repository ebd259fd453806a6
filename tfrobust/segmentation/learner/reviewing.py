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
from tfrobust.core.training.batches import Batch
from tfrobust.faults import Accountant, SampleId, counted, say
from tfrobust.segmentation.data.splits.holdout import name_hash
from tfrobust.segmentation.learner.data import Data
from tfrobust.segmentation.learner.scoring import Prediction, TiledScoring
from tfrobust.segmentation.predict.predictor import Predictor
from tfrobust.segmentation.predict.tiling import Block
from tfrobust.segmentation.reports.examples import Example
from tfrobust.segmentation.reports.review import Reviewer
from tfrobust.segmentation.reports.suspicion import Disputes

_SHARE_OF_THE_RUN = 1 / 6
_LEAST_SECONDS = 100
_SECONDS_BETWEEN_LINES = 30


class SampleScoring(TiledScoring):
    """Scores a split, in an order that is unrelated to the names, and shows it to a reviewer."""

    def __init__(
        self,
        model: keras.Model,
        predictor: Predictor,
        data: Data,
        split: str,
        reviewer: Reviewer,
        metrics: Sequence[keras.Metric],
    ) -> None:
        super().__init__(model, predictor, data, split, metrics=metrics)
        self._reviewer = reviewer
        self._pairs.sort(key=lambda pair: name_hash(f"order {pair.name} {pair.slice}"))
        self._split_of = {pair.id: pair.split for pair in self._pairs}

    def __call__(self, batch: Batch) -> Prediction:
        made, sample = super().__call__(batch), batch.samples[0]
        paths = tuple(map(original_path, sample.files))
        self._reviewer.add(
            SampleId(next(iter(paths), None), sample.item, paths[1:]),
            self._split_of.get(sample, self._split),
            made.image,
            Example.of(str(made.key), made.image, made.mask, made.classes),
            self._matrix.latest,
            self._disputes,
        )
        return made

    def _logits(self, image: np.ndarray, mask: np.ndarray) -> Iterator[Block]:
        self._disputes = Disputes(mask, self._data.profile.scheme.num_classes)
        for block in super()._logits(image, mask):
            self._disputes.add(*block)
            yield block


class Reviewing:
    """Feeds one reviewer with the splits of a job.

    Attributes:
        reviewer: What has seen the samples.
        is_cut_short: Whether time ran out before some split's end.
    """

    def __init__(
        self, model: keras.Model, predictor: Predictor, data: Data, ranked_split: str | None = None
    ) -> None:
        self.reviewer = Reviewer(data.profile.scheme.num_classes, ranked_split)
        self.is_cut_short = False
        self._model, self._predictor, self._data = model, predictor, data

    def score(
        self, split: str, accountant: Accountant, own: Sequence[keras.Metric]
    ) -> dict[str, Any]:
        """Goes over all of a split, and returns its metrics, the user's `own` among them."""
        return self._scoring(split, own).score(accountant).metrics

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

    def _scoring(self, split: str, own: Sequence[keras.Metric] = ()) -> SampleScoring:
        return SampleScoring(self._model, self._predictor, self._data, split, self.reviewer, own)


def time_to_review(seconds_of_training: float) -> float:
    """Returns how long the end of a run may spend on single samples."""
    return max(_SHARE_OF_THE_RUN * seconds_of_training, _LEAST_SECONDS)
