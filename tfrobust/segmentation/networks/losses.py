"""Cross-entropy, focal and Dice losses on logits and sparse masks."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from tfrobust.segmentation.networks.layers.convolution import on_cpu

_TERMS = ("cross_entropy", "dice", "focal")


def create_loss(
    name: str,
    *,
    num_classes: int,
    class_weights: Sequence[float] | None = None,
    ignore_index: int | None = None,
    activation: str = "softmax",
) -> keras.losses.Loss:
    """Builds a loss of (N, H, W) class numbers and (N, H, W, classes) logits.

    ```python
    loss = create_loss("cross_entropy+dice", num_classes=3, ignore_index=255)
    ```

    A batch of ignored pixels has no loss and no gradient. Any other label that is not a class
    makes both NaN, so that the step is seen to fail, under XLA too.

    Args:
        name: `cross_entropy`, `dice`, `focal`, or a sum such as `focal+0.5*dice`.
        num_classes: How many logits each pixel has.
        class_weights: How much each class counts, relative to the others.
        ignore_index: The label of pixels that add nothing to the loss.
        activation: With `sigmoid`, classes may overlap, and a mask has a bit for each of them.
    """
    kind = {"softmax": SegmentationLoss, "sigmoid": OverlapLoss}[activation]
    return kind(
        terms=name, num_classes=num_classes, class_weights=class_weights, ignore_index=ignore_index
    )


@keras.saving.register_keras_serializable("tfrobust")
class SegmentationLoss(keras.losses.Loss):
    """What `create_loss` returns."""

    fewest_classes = 2

    def __init__(
        self,
        *,
        terms: str,
        num_classes: int,
        class_weights: Sequence[float] | None = None,
        ignore_index: int | None = None,
        name: str = "segmentation_loss",
        reduction: str | None = "sum_over_batch_size",
    ) -> None:
        super().__init__(name=name, reduction=reduction, dtype="float32")
        if num_classes < self.fewest_classes:
            raise ValueError(f"num_classes is {num_classes}. Count the background: give 2 or more.")
        weights = [1.0] * num_classes if class_weights is None else list(map(float, class_weights))
        if len(weights) != num_classes:
            raise ValueError(
                f"There are {len(weights)} class weights for {num_classes} classes. "
                "Give one for each."
            )
        if not (all(0 <= weight < math.inf for weight in weights) and any(weights)):
            raise ValueError("Class weights must be finite, 0 or more, and not all 0.")
        self.terms = terms
        self.num_classes = int(num_classes)
        self.class_weights = tuple(weights)
        self.ignore_index = None if ignore_index is None else int(ignore_index)
        self._factors = _parse(terms)

    def __call__(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> tf.Tensor:
        if sample_weight is not None and len(tf.convert_to_tensor(sample_weight).shape) == 1:
            sample_weight = tf.reshape(sample_weight, [-1, 1, 1])
        return super().__call__(y_true, y_pred, sample_weight)

    def call(self, y_true: tf.Tensor, y_pred: tf.Tensor) -> tf.Tensor:
        """Returns a value for each pixel, scaled so that their plain mean is the loss."""
        labels = flat_labels(y_true, y_pred, self.num_classes)
        logits = tf.reshape(y_pred, [-1, self.num_classes])
        is_class = (labels >= 0) & (labels < self.num_classes) & (labels == tf.floor(labels))
        counted = tf.where(is_class, 1.0, math.nan)
        if self.ignore_index is not None:
            counted = tf.where(labels == self.ignore_index, 0.0, counted)
        classes = tf.cast(tf.where(is_class, labels, 0.0), tf.int32)
        surprise = tf.nn.sparse_softmax_cross_entropy_with_logits(classes, logits)
        weights = counted * tf.gather(tf.constant(self.class_weights), classes)

        losses = tf.zeros_like(surprise)
        for term, factor in self._factors.items():
            if term == "dice":
                dice = self._dice(logits, classes, tf.exp(-surprise), counted)
                losses += factor * dice * _share(counted)
            else:
                focus = tf.square(1 - tf.exp(-surprise)) if term == "focal" else 1.0
                losses += factor * focus * surprise * _share(weights)
        return tf.reshape(losses, tf.shape(y_pred)[:-1])

    def _dice(
        self, logits: tf.Tensor, classes: tf.Tensor, right: tf.Tensor, counted: tf.Tensor
    ) -> tf.Tensor:
        """Returns the soft Dice loss of the whole batch, over the classes that it holds."""
        overlap = _sums_by_class(right * counted, classes, self.num_classes)
        actual = _sums_by_class(counted, classes, self.num_classes)
        predicted = tf.matmul(counted[None], tf.nn.softmax(logits))[0]
        weights = tf.where(actual > 0, tf.constant(self.class_weights), 0.0)
        scores = (2 * overlap + 1) / (actual + predicted + 1)
        return tf.reduce_mean((1 - scores) * _share(weights))

    def get_config(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "reduction": self.reduction,
            "terms": self.terms,
            "num_classes": self.num_classes,
            "class_weights": list(self.class_weights),
            "ignore_index": self.ignore_index,
        }


@keras.saving.register_keras_serializable("tfrobust")
class OverlapLoss(SegmentationLoss):
    """The same terms for each class on its own. Class `n` is bit `n` of a mask."""

    fewest_classes = 1

    def __call__(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> tf.Tensor:
        # Keras casts masks to float32, which would lose the higher bits.
        bits = class_bits(y_true, y_pred, self.num_classes, self.ignore_index)
        return super().__call__(bits, y_pred, sample_weight)

    def call(self, y_true: tf.Tensor, y_pred: tf.Tensor) -> tf.Tensor:
        is_on, counted = y_true
        logits, weights = (
            tf.reshape(y_pred, [-1, self.num_classes]),
            tf.constant(self.class_weights),
        )
        surprise = tf.nn.sigmoid_cross_entropy_with_logits(is_on, logits)
        losses = tf.zeros_like(counted)
        for term, factor in self._factors.items():
            if term == "dice":
                chances = tf.sigmoid(logits)
                overlap, actual, predicted = (
                    tf.matmul(counted[None], each)[0] for each in (chances * is_on, is_on, chances)
                )
                scores = (2 * overlap + 1) / (actual + predicted + 1)
                present = tf.where(actual > 0, weights, 0.0)
                losses += factor * tf.reduce_mean((1 - scores) * _share(present))
            else:
                focus = tf.square(1 - tf.exp(-surprise)) if term == "focal" else 1.0
                losses += factor * tf.reduce_sum(focus * surprise * _share(weights), -1)
        return tf.reshape(losses * _share(counted), tf.shape(y_pred)[:-1])


def class_bits(
    masks: Any, logits: Any, num_classes: int, ignore_index: int | None
) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns, for each pixel, a row that is 1 where a class is on, and whether it counts."""
    labels = flat_labels(tf.cast(masks, tf.int32), tf.convert_to_tensor(logits), num_classes)
    bits = tf.bitwise.bitwise_and(labels[:, None], [1 << n for n in range(num_classes)])
    is_counted = labels != (-1 if ignore_index is None else ignore_index)
    return tf.cast(bits > 0, tf.float32), tf.cast(is_counted, tf.float32)


def flat_labels(masks: tf.Tensor, logits: tf.Tensor, num_classes: int) -> tf.Tensor:
    """Returns one label for each pixel of `logits`, having checked that the two fit."""
    if logits.shape[-1] not in (None, num_classes):
        raise ValueError(
            f"The model gives {logits.shape[-1]} logits for each pixel, and there are "
            f"{num_classes} classes. Build it with one output channel for each class."
        )
    if masks.shape.rank == logits.shape.rank and masks.shape[-1] == 1:
        masks = tf.squeeze(masks, -1)
    if not masks.shape.is_compatible_with(logits.shape[:-1]):
        raise ValueError(
            f"Masks of shape {masks.shape} do not fit logits of shape {logits.shape}. "
            "Give one class number for each pixel of the model's output."
        )
    if not (masks.shape[1:].is_fully_defined() and logits.shape[1:].is_fully_defined()):
        tf.debugging.assert_equal(
            tf.shape(masks), tf.shape(logits)[:-1], "The masks and the logits differ in size."
        )
    return tf.reshape(masks, [-1])


def _sums_by_class(values: tf.Tensor, classes: tf.Tensor, count: int) -> tf.Tensor:
    if on_cpu():
        return tf.math.unsorted_segment_sum(values, classes, count)
    # On an accelerator, a scatter would have all the pixels queue for a few addresses.
    return tf.reduce_sum(tf.one_hot(classes, count) * values[:, None], 0)


def _share(weights: tf.Tensor) -> tf.Tensor:
    """Scales `weights` to a mean of 1, unless all are 0."""
    mean = tf.reduce_mean(weights)
    return weights / tf.where(mean == 0, 1.0, mean)


def _parse(terms: str) -> dict[str, float]:
    factors: dict[str, float] = {}
    for part in terms.split("+"):
        number, _, term = (word.strip() for word in part.rpartition("*"))
        try:
            factor = float(number or 1)
        except ValueError:
            factor = math.nan
        if term not in _TERMS or not 0 < factor < math.inf:
            raise ValueError(
                f"There is no loss {part.strip()!r}. Choose from {', '.join(_TERMS)}, "
                "or a sum such as cross_entropy+0.5*dice."
            )
        factors[term] = factors.get(term, 0.0) + factor
    return factors
