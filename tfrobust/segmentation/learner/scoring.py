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
from tfrobust.faults import Accountant, Fault, FaultError, FaultLog, FaultPolicy, SampleId
from tfrobust.segmentation.data import Pair
from tfrobust.segmentation.learner.data import Data
from tfrobust.segmentation.learner.whole_pairs import WholePairs
from tfrobust.segmentation.predict.predictor import Predictor
from tfrobust.segmentation.predict.tiling import Block, as_block
from tfrobust.segmentation.reports.examples import Example
from tfrobust.segmentation.tasks import Labels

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
        result: The prediction as `predict` gives it, with objects' numbers or overlapping classes.
    """

    key: str | int
    image: np.ndarray
    mask: np.ndarray
    classes: np.ndarray
    loss: float | None = None
    result: np.ndarray | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Scores:
    """The result of one pass over a split.

    Attributes:
        metrics: The document of `metrics.json`.
        first: The first few samples.
    """

    metrics: dict[str, Any]
    first: list[Example]


class VolumeLogits:
    """Gives a 3D model's logits slice by slice, to a loop that asks for the slices in order."""

    def __init__(self, predictor: Predictor, data: Data) -> None:
        self._predictor, self._loader = predictor, data.loader
        self.forget()

    def forget(self) -> None:
        """Drops the volume that is under way, since the weights may have changed."""
        self._image: str | None = None
        self._slices: Iterator[tuple[int, np.ndarray]] = iter(())

    def of(self, pair: Pair) -> np.ndarray:
        """Returns the logits of a slice, or raises `FaultError`."""
        assert self._loader is not None
        if pair.image != self._image:
            self.forget()
            with watch.may_be_slow():
                volume = self._loader.read_volume([pair])
            slices = self._predictor.slice_logits(volume.image, volume.geometry.millimetres)
            self._image, self._slices = pair.image, enumerate(slices)
        with watch.may_be_slow():
            for index, logits in self._slices:
                if index == pair.slice:
                    return logits
        raise FaultError(
            Fault(code="non_finite", stage="check", message="the volume has no logits")
        )


class TiledScoring(EvaluationStep):
    """Predicts each sample of a split in tiles, with the model's current weights, and scores it."""

    def __init__(
        self,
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
        self._task, self._pair_of = data.task, {pair.id: pair for pair in self._pairs}
        self._volume_logits = VolumeLogits(predictor, data)
        outputs = len(data.task.outputs)
        signature = tf.TensorSpec([1, None, None], tf.int32), tf.TensorSpec([1, None, None, None])
        self._loss = loss and tf.function(
            lambda mask, logits: tf.reduce_mean(
                loss(mask, tf.ensure_shape(logits, [1, None, None, outputs]))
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
        metrics = {**self.scorer.to_metrics(dropped=dropped), "split": self._split}
        if self._metrics:
            own = self._own_scores().items()
            metrics["own"] = {name: value if math.isfinite(value) else None for name, value in own}
        return Scores(metrics=metrics, first=self._first)

    def begin(self, *, is_counted: bool) -> None:
        self._volume_logits.forget()
        self.scorer = self._task.scorer(self._data.ignore_index)
        self._first: list[Example] = []
        self._total_loss, self.logs = 0.0, {}
        for metric in self._metrics:
            metric.reset_state()

    def pieces(self, batch: Batch) -> list[Batch]:
        return [batch.take([row]) for row in range(batch.size)] if batch.size > 1 else [batch]

    def __call__(self, batch: Batch) -> Prediction:
        image, labels, *more = (
            np.asarray(each)[0] for each in batch.data[: 2 if self._is_own else 4]
        )
        task, sample = self._task, batch.samples[0]
        truth = Labels(self._checked(labels.reshape(labels.shape[:2])), *more[1:])
        target = task.target(truth) if self._loss or self._metrics else truth.classes
        decided, loss = np.empty(target.shape, task.dtype), 0.0
        try:
            for rows, columns, logits in self._logits(sample, image, truth):
                decided[rows, columns], part = task.decide(logits), target[rows, columns]
                if self._loss is not None:
                    mean = self._loss(part[None].astype(np.int32), logits[None].astype(np.float32))
                    loss += float(mean) * part.size / target.size
                for metric in self._metrics:
                    metric.update_state(tf.constant(part[None]), tf.constant(logits[None]))
                watch.beat()
        except FaultError:
            raise broken_outputs(tf.constant(image)) from None
        key, result = key_of(sample), task.result(decided)
        self.scorer.score(truth, result)
        self._total_loss += loss
        self._scored(sample, image, truth, result, more[0] if more else np.zeros(1))
        array = task.as_array(result) if self.predicts else None
        return Prediction(key, image, truth.classes, result.classes, self._loss and loss, array)

    def result(self) -> dict[str, Any]:
        samples = self.scorer.samples
        logs = {"loss": self._total_loss / samples if samples else None}
        logs |= self.scorer.logs() | self._own_scores()
        return {name: math.nan if value is None else value for name, value in logs.items()}

    @property
    def _is_own(self) -> bool:
        return self._split in self._data.datasets

    def _scored(
        self,
        sample: SampleId,
        image: np.ndarray,
        truth: Labels,
        result: Labels,
        spacing: np.ndarray,
    ) -> None:
        """Is given each sample once it has been counted."""
        if len(self._first) < _EXAMPLES:
            self._first.append(
                Example.of(str(key_of(sample)), image, truth.classes, result.classes)
            )

    def _own_scores(self) -> dict[str, float]:
        return {metric.name: float(np.mean(metric.result())) for metric in self._metrics}

    def _logits(self, sample: SampleId, image: np.ndarray, truth: Labels) -> Iterator[Block]:
        if self._predictor.takes_volumes:
            return iter([as_block(self._volume_logits.of(self._pair_of[sample]))])
        return self._predictor.logits(image, output_size=truth.classes.shape)

    def _checked(self, labels: np.ndarray) -> np.ndarray:
        """Returns the mask of a sample. The reader has checked those of a folder."""
        if not self._is_own:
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
