"""Scores a model on one split, at the masks' own resolution."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfrobust.faults import Fault, FaultError, FaultLog
from tfrobust.learner.data import Data
from tfrobust.liveness import watch
from tfrobust.reports.examples import Example
from tfrobust.serving import ConfusionMatrix, Predictor
from tfrobust.serving.predictor import most_likely
from tfrobust.storage import original_path
from tfrobust.training import predict_robust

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
        loss: The mean loss of the samples, if one was asked for.
        is_finite: Whether the model gave finite outputs for every sample.
        first: The first few samples.
        ranked: The few best and the few worst, best first.
    """

    metrics: dict[str, Any]
    loss: float | None
    is_finite: bool
    first: list[Example]
    ranked: list[Example]


class Scorer:
    """Predicts and scores splits with the current weights of a model."""

    def __init__(
        self, model: keras.Model, predictor: Predictor, data: Data, loss: Loss | None = None
    ) -> None:
        self._model = model
        self._predictor = predictor
        self._data = data
        signature = tf.TensorSpec([1, None, None], tf.int32), tf.TensorSpec([1, None, None, None])
        self._loss = loss and tf.function(
            lambda mask, logits: tf.reduce_mean(
                loss(mask, tf.ensure_shape(logits, [1, None, None, model.output.shape[-1]]))
            ),
            input_signature=signature,
            autograph=False,
        )

    def score(self, split: str, log: FaultLog, *, epoch: int | None = None) -> Scores:
        """Scores every sample that can be read, and records the others in `log`."""
        data, scheme = self._data, self._data.basis.scheme
        matrix = ConfusionMatrix(scheme.names, ignore_index=data.ignore_index)
        faults: list[Fault] = []
        losses: list[float] = []
        first: list[Example] = []
        ranked: list[Example] = []

        def record(fault: Fault) -> None:
            faults.append(fault)
            log.record(dataclasses.replace(fault, epoch=epoch))

        for each in self.predictions(split, record):
            score = matrix.add(each.mask, each.classes)
            example = Example.of(str(each.key), each.image, each.mask, each.classes, score)
            first = [*first, example][:_EXAMPLES]
            ranked = sorted([*ranked, example], key=lambda one: -(one.score or 0))
            del ranked[_EXAMPLES:-_EXAMPLES]
            losses += [] if each.loss is None else [each.loss]
        dropped = sum(fault.severity == "error" for fault in faults)
        if split not in data.datasets:
            dropped += sum(split in ("all", pair.split) for pair in data.rejected)
        return Scores(
            metrics={**matrix.to_metrics(dropped=dropped), "split": split},
            loss=float(np.mean(losses)) if losses else None,
            is_finite=not any(map(_blames_the_model, faults)),
            first=first,
            ranked=ranked,
        )

    def predictions(self, split: str, record: Callable[[Fault], object]) -> Iterator[Prediction]:
        """Yields each sample of `split` that survives, and hands each fault to `record`."""
        self._data.require(split)
        if split in self._data.datasets:
            return self._of_dataset(self._data.datasets[split], record)
        return self._of_folder(split, record)

    def _of_folder(self, split: str, record: Callable[[Fault], object]) -> Iterator[Prediction]:
        loader = self._data.loader
        assert loader is not None
        for pair in (each.pair for each in self._data.pairs(split)):
            key = original_path(pair.image)
            try:
                with watch.reading([pair.image, pair.mask]):
                    sample = loader.read(pair)
                for warning in sample.warnings:
                    record(warning)
                classes, loss = np.empty_like(sample.mask), 0.0
                for rows, columns, logits in self._predictor.logits(sample.image):
                    classes[rows, columns] = most_likely(logits)
                    mask = sample.mask[rows, columns]
                    loss += (self._loss_of(mask, logits) or 0.0) * mask.size / classes.size
                    watch.beat()
            except FaultError as error:
                fault = error.fault
                record(fault if fault.path else _of_sample(key, fault.code, fault.message))
            else:
                yield Prediction(key, sample.image, sample.mask, classes, self._loss and loss)

    def _of_dataset(
        self, dataset: tf.data.Dataset, record: Callable[[Fault], object]
    ) -> Iterator[Prediction]:
        log, classes = FaultLog(echo=False), self._data.basis.scheme.num_classes
        for sample in predict_robust(self._model, dataset, fault_log=log):
            labels = np.reshape(sample.labels, sample.outputs.shape[:2])
            strays = labels[~np.isin(labels, [*range(classes), self._data.ignore_index])]
            if strays.size:
                message = f"the mask holds {strays[0]}, and the classes are 0-{classes - 1}"
                record(_of_sample(sample.key, "label_out_of_range", message))
            else:
                mask = labels.astype(np.int32)
                loss = self._loss_of(mask, sample.outputs)
                yield Prediction(sample.key, sample.inputs, mask, most_likely(sample.outputs), loss)
        for fault in log:
            record(fault)

    def _loss_of(self, mask: np.ndarray, logits: np.ndarray) -> float | None:
        if self._loss is None:
            return None
        return float(self._loss(mask[None].astype(np.int32), logits[None].astype(np.float32)))


def _blames_the_model(fault: Fault) -> bool:
    """Tells NaN outputs for finite inputs, which spoil an epoch, from NaN in a sample."""
    return fault.code == "non_finite" and "the model" in fault.message


def _of_sample(key: str | int, code: str, message: str) -> Fault:
    if isinstance(key, str):
        return Fault(code=code, stage="validation", path=key, message=message)
    return Fault(code=code, stage="validation", message=f"sample {key}: {message}")
