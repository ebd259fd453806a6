"""The parts that a user gives in place of the configured ones, fitted to the rest."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf
from keras.optimizers.schedules import LearningRateSchedule

from tfrobust.faults import UsageError
from tfrobust.segmentation.inputs import Augment
from tfrobust.segmentation.learner.callbacks.schedule import DECAYS, Decay
from tfrobust.segmentation.networks import MeanIoU
from tfrobust.segmentation.networks.heads import ClassLogits
from tfrobust.segmentation.networks.losses import SegmentationLoss
from tfrobust.segmentation.networks.preparation import network_of

Measure = Callable[[Any, Any], Any]

_TAKEN_NAMES = ("loss", "mean_iou", "pixel_accuracy", "epoch", "step", "samples", "learning_rate")


@dataclasses.dataclass(frozen=True, kw_only=True)
class OwnParts:
    """The keywords of `Learner`."""

    model: keras.Model | None
    loss: Measure | None
    metrics: Sequence[keras.Metric | Measure]
    augment: Augment | None
    optimizer: keras.optimizers.Optimizer | None
    schedule: Decay | LearningRateSchedule | None
    callbacks: Sequence[keras.callbacks.Callback]

    def __post_init__(self) -> None:
        if self.optimizer is not None and isinstance(self.schedule, LearningRateSchedule):
            raise UsageError("Give the schedule to your optimizer, as its learning_rate.")
        if not isinstance(self.metrics, list | tuple) or not all(map(callable, self.metrics)):
            raise UsageError(
                f"metrics is {self.metrics!r}. Give a list of Keras metrics, or of functions of "
                "masks and outputs, such as [keras.metrics.SparseCategoricalAccuracy()]."
            )
        names = [*_TAKEN_NAMES, *map(_name_of, self.metrics)]
        if twice := [name for name in names if names.count(name) > 1]:
            raise UsageError(f"There is a score named {twice[0]} already. Rename your metric.")

    @property
    def decay(self) -> Decay | None:
        """The user's schedule, or a level one if a callback sets the rate."""
        setters = keras.callbacks.LearningRateScheduler, keras.callbacks.ReduceLROnPlateau
        if self.schedule is None and any(isinstance(each, setters) for each in self.callbacks):
            return DECAYS["constant"]
        return self.schedule

    def loss_for(self, model: keras.Model) -> Measure | None:
        """Returns the user's loss, if any, as a function of masks and `model`'s logits."""
        loss = self.loss
        if loss is None or (outputs := _outputs_for(loss, model)) is None:
            return loss
        if isinstance(loss, keras.Loss):
            return _LossOfOutputs(loss, outputs)
        return lambda masks, logits: loss(masks, outputs(logits))

    def metrics_for(self, model: keras.Model, ignore_index: int) -> list[keras.Metric]:
        """Returns the user's metrics, as metrics of masks and `model`'s logits."""
        return [_OwnMetric(each, _outputs_for(each, model), ignore_index) for each in self.metrics]


def _outputs_for(measure: Measure, model: keras.Model) -> Callable[[Any], Any] | None:
    """Returns what turns logits into the outputs that a loss or a metric was written for."""
    head = network_of(model).layers[-1]
    if not isinstance(head, ClassLogits) or isinstance(measure, SegmentationLoss | MeanIoU):
        return None
    takes_logits = hasattr(measure, "get_config") and measure.get_config().get("from_logits")
    return lambda logits: head.as_built(logits, activated=not takes_logits)


def _name_of(metric: Any) -> str:
    name = getattr(metric, "name", None) or getattr(metric, "__name__", type(metric).__name__)
    return name.strip("<>")


class _LossOfOutputs(keras.Loss):
    def __init__(self, loss: keras.Loss, outputs: Callable[[Any], Any]) -> None:
        super().__init__(name=loss.name, reduction=loss.reduction)
        self._loss, self._outputs = loss, outputs

    def __call__(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> tf.Tensor:
        return self._loss(y_true, self._outputs(y_pred), sample_weight)


class _OwnMetric(keras.Metric):
    """A Keras metric gets ignored pixels with a weight of 0. A function gets them as they are."""

    def __init__(
        self, given: Measure, outputs: Callable[[Any], Any] | None, ignore_index: int
    ) -> None:
        super().__init__(name=_name_of(given))
        is_function = not isinstance(given, keras.Metric)
        self._function = given if is_function else None
        self._metric: keras.Metric = keras.metrics.Mean() if is_function else given
        self._outputs, self._ignore_index = outputs, ignore_index

    def update_state(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> None:
        masks = tf.cast(tf.reshape(y_true, tf.shape(y_pred)[:-1]), tf.int32)
        outputs = self._outputs(y_pred) if self._outputs else y_pred
        if self._function is not None:
            mean = tf.reduce_mean(tf.cast(self._function(masks, outputs), tf.float32))
            self._metric.update_state(mean, tf.cast(tf.size(masks), tf.float32))
            return
        counted = masks != self._ignore_index
        masks = tf.where(counted, masks, 0)
        masks = masks[..., None] if outputs.shape[-1] == 1 else masks
        self._metric.update_state(masks, outputs, sample_weight=tf.cast(counted, tf.float32))

    def result(self) -> tf.Tensor:
        return self._metric.result()

    def reset_state(self) -> None:
        self._metric.reset_state()
