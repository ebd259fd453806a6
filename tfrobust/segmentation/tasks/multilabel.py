"""Classes that may overlap. Each has its own output, and its own bit in a target."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tfrobust.faults import UsageError
from tfrobust.segmentation.data.images.resizing import resize_nearest
from tfrobust.segmentation.data.labels.scheme import LabelScheme
from tfrobust.segmentation.data.labels.to_classes import classes_of_labels
from tfrobust.segmentation.data.reader import Sample
from tfrobust.segmentation.scores.labels import Labels
from tfrobust.segmentation.scores.overlaps import OverlapScorer
from tfrobust.segmentation.scores.pixels import PixelScorer
from tfrobust.segmentation.tasks.semantic import Task, small_regions

MOST_CLASSES = 30


class Multilabel(Task):
    """Class `n` is bit `n - 1`. The background, class 0, has neither a bit nor an output."""

    activation = "sigmoid"
    extra_outputs = -1

    def __init__(self, scheme: LabelScheme) -> None:
        if scheme.num_classes - 1 > MOST_CLASSES:
            raise UsageError(
                f"--task multilabel takes up to {MOST_CLASSES} classes, and there are "
                f"{scheme.num_classes - 1}. Merge some, or train a model for each group of them."
            )
        super().__init__(scheme)

    @property
    def outputs(self) -> tuple[str, ...]:
        return self.scheme.names[1:]

    @property
    def dtype(self) -> type[np.integer]:
        return np.uint8 if len(self.outputs) < 8 else np.int32

    def output_pixels(self, class_pixels: Sequence[int]) -> Sequence[int]:
        return class_pixels[1:]

    def truth(self, sample: Sample) -> Labels:
        stored, scheme = sample.stored, self.scheme
        if stored is None:
            bits = (sample.mask == 1).astype(self.dtype)
        elif stored.regions:
            bits = np.zeros(stored.outline().pixels.shape[:2], self.dtype)
            for name, box, inside, _ in stored.regions:
                index = scheme.index_of_name.get(name or "", 1 if name else 0)
                bits[box][inside] |= self._bits([index])
        else:
            classes = classes_of_labels(stored.summary(examine=False), scheme)
            bits = stored.relabel(np.array(list(map(self._bits, classes)), self.dtype))
        bits = resize_nearest(bits, (sample.mask.shape[0], sample.mask.shape[1]))
        is_ignored = sample.mask == scheme.ignore_index
        bits[is_ignored] = 0
        classes_seen = self.result(bits).classes
        classes_seen[is_ignored] = scheme.ignore_index
        return Labels(classes_seen, bits)

    def target(self, truth: Labels) -> np.ndarray:
        assert truth.detail is not None
        is_ignored = truth.classes == self.scheme.ignore_index
        return np.where(is_ignored, self.dtype(self.ignore_index), truth.detail)

    def holds(self, target: np.ndarray, index: int) -> np.ndarray:
        if index == 0:
            return target == 0
        return (target & self._bits([index]) != 0) & (target != self.ignore_index)

    def shown(self, target: np.ndarray) -> np.ndarray:
        is_ignored = target == self.ignore_index
        classes = self.result(np.where(is_ignored, 0, target)).classes
        return np.where(is_ignored, self.scheme.ignore_index, classes)

    def probabilities(self, logits: np.ndarray) -> np.ndarray:
        return (1 + np.tanh(logits / 2)) / 2

    def decide(self, logits: np.ndarray) -> np.ndarray:
        return (logits > 0) @ (1 << np.arange(logits.shape[-1])).astype(self.dtype)

    def result(self, decided: np.ndarray) -> Labels:
        """Where classes overlap, the one with the fewest pixels is shown."""
        labels = Labels(np.zeros(decided.shape, np.uint8), decided)
        sizes = {n: np.count_nonzero(self.area_of(labels, n)) for n in self.foreground}
        for index in sorted(sizes, key=lambda n: -sizes[n]):
            labels.classes[self.area_of(labels, index)] = index
        return labels

    @property
    def foreground(self) -> list[int]:
        return list(range(1, self.scheme.num_classes))

    def as_array(self, result: Labels) -> np.ndarray:
        return np.stack([self.area_of(result, index) for index in self.foreground], axis=-1)

    def class_logits(self, logits: np.ndarray, truth: Labels) -> np.ndarray:
        """A class that is labelled too, under the one that is shown, disputes nothing."""
        is_hidden = self.as_array(truth) & (truth.classes[..., None] != self.foreground)
        return np.pad(np.where(is_hidden, -1e4, logits), [(0, 0), (0, 0), (1, 0)])

    def area_of(self, labels: Labels, index: int) -> np.ndarray:
        assert labels.detail is not None
        return labels.detail & self._bits([index]) != 0

    def drop_small(self, result: Labels, least: float) -> Labels:
        assert result.detail is not None
        for index in self.foreground:
            result.detail[small_regions(self.area_of(result, index), least)] ^= self._bits([index])
        return self.result(result.detail)

    def scorer(self, ignore_index: int) -> PixelScorer:
        return OverlapScorer(self.scheme.names, ignore_index=ignore_index)

    def _bits(self, indices: Sequence[int]) -> int:
        return sum(1 << (index - 1) for index in indices if 0 < index < self.scheme.num_classes)
