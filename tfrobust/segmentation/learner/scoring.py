"""Scores a model on one split, at the masks' own resolution."""

from __future__ import annotations

import collections
import dataclasses
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfrobust.core.liveness import watch
from tfrobust.core.storage import original_path
from tfrobust.core.training.adapters.epoch_iterator import EpochIterator
from tfrobust.core.training.batches import Batch
from tfrobust.core.training.distribute.cluster import Cluster
from tfrobust.core.training.evaluator import Evaluator
from tfrobust.core.training.run import batches_of
from tfrobust.core.training.sample_results import key_of
from tfrobust.core.training.step.evaluation_step import EvaluationStep, broken_outputs
from tfrobust.core.training.step.failure import StepFailed
from tfrobust.faults import Accountant, FaultError, FaultLog, FaultPolicy
from tfrobust.segmentation.learner.data import Data
from tfrobust.segmentation.learner.whole_pairs import WholePairs
from tfrobust.segmentation.predict.predictor import Predictor, most_likely
from tfrobust.segmentation.predict.tiling import Block
from tfrobust.segmentation.reports.examples import Example
from tfrobust.segmentation.scores.pixels import ConfusionMatrix

Loss = Callable[[Any, Any], Any]

_EXAMPLES = 4


@dataclasses.dataclass(frozen=True)
class Prediction:
    """One sample and what the model made of it.

    Attributes:
        key: The image's path, or its position in a data set.
        image: The raw pixels.
        mask: The true class of each pixel.
        classes: The predicted one.
        loss: The loss of this sample, if one was asked for.
    """

    key: str | int
    image: np.ndarray
    mask: np.ndarray
    classes: np.ndarray
    loss: float | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Scores:
    """The result of one pass over a split.

    Attributes:
        metrics: The document of `metrics.json`.
        first: The first few samples.
    """

    metrics: dict[str, Any]
    first: list[Example]


class TiledScoring(EvaluationStep):
    """Predicts each sample of a split in tiles, with the model's current weights, and scores it."""

    def __init__(
        self,
        model: keras.Model,
        predictor: Predictor,
        data: Data,
        split: str,
        loss: Loss | None = None,
        *,
        metrics: Sequence[keras.Metric] = (),
    ) -> None:
        data.require(split)
        self._metrics = metrics
        self._predictor, self._data, self._split = predictor, data, split
        self._pairs = [each.pair for each in data.pairs(split)]
        signature = tf.TensorSpec([1, None, None], tf.int32), tf.TensorSpec([1, None, None, None])
        self._loss = loss and tf.function(
            lambda mask, logits: tf.reduce_mean(
                loss(mask, tf.ensure_shape(logits, [1, None, None, model.output.shape[-1]]))
            ),
            input_signature=signature,
            autograph=False,
        )

    def evaluator(self, accountant: Accountant) -> Evaluator:
        """Returns the loop over the split. Each worker of a cluster goes over all of it."""
        split = self._split
        account = accountant.account("validation" if split == "val" else f"{split} scores")
        if split in self._data.datasets:
            batches = batches_of((self._data.datasets[split], None, None), account)
        else:
            pairs = WholePairs(self._data, split, self._pairs, account)
            batches = EpochIterator(pairs, steps=None, is_training=False)
        return Evaluator(self, batches, Cluster())

    def predictions(self, accountant: Accountant) -> Iterator[Prediction]:
        """Yields each sample that survives."""
        self.predicts, self._evaluator = True, self.evaluator(accountant)
        with self._evaluator.batches.opened(self._evaluator.cluster, seed=None):
            yield from (prediction for _, prediction in self._evaluator.run())
            self._evaluator.finish(may_be_empty=True)

    def score(self, accountant: Accountant) -> Scores:
        """Scores every sample that survives."""
        collections.deque(self.predictions(accountant), maxlen=0)
        return self.scores(self._evaluator.dropped)

    def scores(self, dropped: int) -> Scores:
        """Returns what the last pass found."""
        metrics = {**self._matrix.to_metrics(dropped=dropped), "split": self._split}
        if self._metrics:
            own = self._own_scores().items()
            metrics["own"] = {name: value if math.isfinite(value) else None for name, value in own}
        return Scores(metrics=metrics, first=self._first)

    def begin(self, *, is_counted: bool) -> None:
        names = self._data.profile.scheme.names
        self._matrix = ConfusionMatrix(names, ignore_index=self._data.ignore_index)
        self._first: list[Example] = []
        self._total_loss, self.logs = 0.0, {}
        for metric in self._metrics:
            metric.reset_state()

    def pieces(self, batch: Batch) -> list[Batch]:
        return [batch.take([row]) for row in range(batch.size)] if batch.size > 1 else [batch]

    def __call__(self, batch: Batch) -> Prediction:
        image, labels = (np.asarray(each)[0] for each in batch.data[:2])
        mask = self._checked(labels.reshape(labels.shape[:2]))
        classes, loss = np.empty_like(mask), 0.0
        try:
            for rows, columns, logits in self._logits(image, mask):
                classes[rows, columns], part = most_likely(logits), mask[rows, columns]
                if self._loss is not None:
                    mean = self._loss(part[None].astype(np.int32), logits[None].astype(np.float32))
                    loss += float(mean) * part.size / mask.size
                for metric in self._metrics:
                    metric.update_state(tf.constant(part[None]), tf.constant(logits[None]))
                watch.beat()
        except FaultError:
            raise broken_outputs(tf.constant(image)) from None
        key = key_of(batch.samples[0])
        self._matrix.add(mask, classes)
        if len(self._first) < _EXAMPLES:
            self._first.append(Example.of(str(key), image, mask, classes))
        self._total_loss += loss
        return Prediction(key, image, mask, classes, self._loss and loss)

    def result(self) -> dict[str, Any]:
        metrics, samples = self._matrix.to_metrics(), self._matrix.samples
        logs = {"loss": self._total_loss / samples if samples else None}
        logs |= {name: metrics[name] for name in ("mean_iou", "pixel_accuracy")}
        logs |= self._own_scores()
        return {name: math.nan if value is None else value for name, value in logs.items()}

    def _own_scores(self) -> dict[str, float]:
        return {metric.name: float(np.mean(metric.result())) for metric in self._metrics}

    def _logits(self, image: np.ndarray, mask: np.ndarray) -> Iterator[Block]:
        return self._predictor.logits(image, output_size=mask.shape)

    def _checked(self, labels: np.ndarray) -> np.ndarray:
        """Returns the mask of a sample. The reader has checked those of a folder."""
        if self._split not in self._data.datasets:
            return labels
        classes = self._data.profile.scheme.num_classes
        strays = labels[~np.isin(labels, [*range(classes), self._data.ignore_index])]
        if strays.size:
            message = f"the mask holds {strays[0]}, and the classes are 0-{classes - 1}"
            raise StepFailed("label_out_of_range", message)
        return labels.astype(np.int32)


def accountant_without_limits(log: FaultLog) -> Accountant:
    """Returns the accountant of scores that no training rests on. They say what they left out."""
    return Accountant(FaultPolicy(1.0, sys.maxsize), log, rename=original_path)
