"""One class for each pixel. The other tasks override what differs."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tfrobust.segmentation.data.labels.scheme import LabelScheme
from tfrobust.segmentation.data.labels.to_classes import is_background
from tfrobust.segmentation.data.reader import Sample
from tfrobust.segmentation.scores.labels import Labels
from tfrobust.segmentation.scores.pixels import PixelScorer


class Task:
    """Turns masks into what a network learns, and its outputs into a result.

    Training goes from a sample to its `truth` to its `target`, which is one plane of integers.
    Prediction goes from logits to a plane that is `decide`d block by block, and then to a `result`.

    Attributes:
        activation: What makes probabilities of the logits: `softmax` or `sigmoid`.
        score: The validation score by which the best model is chosen.
        extra_outputs: How many more logits a pixel has than there are classes.
    """

    activation = "softmax"
    score = "mean_iou"
    extra_outputs = 0

    def __init__(self, scheme: LabelScheme) -> None:
        self.scheme = scheme

    @classmethod
    def for_outputs(cls, count: int) -> Task:
        """Returns the task of a model whose classes are known only by their number."""
        labels = tuple(range(count - cls.extra_outputs))
        return cls(LabelScheme(names=tuple(map(str, labels)), labels=labels))

    @property
    def outputs(self) -> tuple[str, ...]:
        """The name of each logit."""
        return self.scheme.names

    @property
    def dtype(self) -> type[np.integer]:
        """The type of a target, and of what `decide` returns."""
        return self.scheme.dtype

    @property
    def ignore_index(self) -> int:
        """What ignored pixels hold in a target."""
        return int(np.iinfo(self.dtype).max)

    @property
    def foreground(self) -> list[int]:
        """Every class but the background."""
        return [n for n in range(self.scheme.num_classes) if not is_background(n, self.scheme)]

    def output_pixels(self, class_pixels: Sequence[int]) -> Sequence[int]:
        """Returns about how many pixels each logit stands for, to weigh the loss by."""
        return class_pixels

    def truth(self, sample: Sample) -> Labels:
        """Returns the labels that a result is compared with."""
        return Labels(sample.mask)

    def target(self, truth: Labels) -> np.ndarray:
        """Returns what the loss is given."""
        return truth.classes

    def holds(self, target: np.ndarray, index: int) -> np.ndarray:
        """Returns where a target shows a class."""
        return target == index

    def shown(self, target: np.ndarray) -> np.ndarray:
        """Returns a target as one class for each pixel, to look at."""
        return target

    def probabilities(self, logits: np.ndarray) -> np.ndarray:
        """Returns a probability for each output, along the last axis."""
        powers = np.exp(logits - logits.max(axis=-1, keepdims=True))
        return powers / powers.sum(axis=-1, keepdims=True)

    def decide(self, logits: np.ndarray) -> np.ndarray:
        """Returns one integer for each pixel of a block."""
        return logits.argmax(axis=-1).astype(self.dtype)

    def result(self, decided: np.ndarray) -> Labels:
        """Returns the labels of a whole image. It may reuse the memory of `decided`."""
        return Labels(decided)

    def stacked(self, results: Sequence[Labels]) -> Labels:
        """Returns the result of a stack, from those of its slices."""
        return Labels.stacked(results)

    def as_array(self, result: Labels) -> np.ndarray:
        """Returns a result as `predict` gives it."""
        return result.classes

    def class_logits(self, logits: np.ndarray, truth: Labels) -> np.ndarray:
        """Returns a logit for each class, by which to dispute `truth.classes`."""
        return logits

    def area_of(self, labels: Labels, index: int) -> np.ndarray:
        """Returns all the pixels of a class."""
        return labels.classes == index

    def drop_small(self, result: Labels, least: float) -> Labels:
        """Returns an image's result without its regions of fewer than `least` pixels."""
        from skimage.segmentation import expand_labels

        classes, dropped = result.classes, np.zeros(result.classes.shape, bool)
        for index in self.foreground:
            dropped |= small_regions(classes == index, least)
        if background := set(range(self.scheme.num_classes)).difference(self.foreground):
            classes[dropped] = min(background)
        elif not dropped.all():  # With no background, the classes around take a region's place.
            grown = expand_labels(np.where(dropped, 0, classes.astype(np.int32) + 1), np.inf)
            classes[dropped] = grown[dropped] - 1
        return result

    def scorer(self, ignore_index: int) -> PixelScorer:
        """Returns what adds up the scores of a split."""
        return PixelScorer(self.scheme.names, ignore_index=ignore_index)


def small_regions(area: np.ndarray, least: float) -> np.ndarray:
    """Returns the connected regions of `area` that have fewer than `least` pixels."""
    from scipy import ndimage

    numbers, count = ndimage.label(area)
    is_small = pixel_counts(numbers, count) < least
    is_small[0] = False
    return is_small[numbers]


def pixel_counts(numbers: np.ndarray, count: int) -> np.ndarray:
    """Returns the pixels of each number from 0 to `count`, with no 64-bit copy of a large scene."""
    return sum(np.bincount(part.ravel(), minlength=count + 1) for part in strips(numbers))  # type: ignore[return-value]


def strips(plane: np.ndarray) -> list[np.ndarray]:
    """Returns views of a few million pixels each."""
    return np.array_split(plane, min(1 + plane.size // 2**22, len(plane)))
