"""Objects that may touch. The network learns the inside of each class, and one border for all.

Each connected inside is then one object, which grows over the border around it.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np
from scipy import ndimage

from tfrobust.segmentation.data.images.resizing import resize_nearest
from tfrobust.segmentation.data.reader import Sample
from tfrobust.segmentation.scores.labels import Labels
from tfrobust.segmentation.scores.objects import ObjectScorer
from tfrobust.segmentation.scores.pixels import PixelScorer
from tfrobust.segmentation.tasks.semantic import Task, pixel_counts, strips

_BORDER = (np.hypot(*np.mgrid[-2:3, -2:3]) < 2.1).astype(np.uint8)  # It reaches two pixels.
_BORDER_SHARE = 0.25  # Of the foreground, for the weights of the loss.
# The loss weighs the foreground more than its share, so a pixel needs more than even odds to be it.
_MOST_BACKGROUND = 0.35
# One pixel of inside joins two objects, so it must be this many times as likely as the border.
_INSIDE_ODDS = 16
_LEAST_PIXELS = 4
_SPECK = 0.02  # Of the median area of an image's objects.
_TILE, _MARGIN = 2048, 32


class Objects(Task):
    """`decide` gives `n` for the inside of class `n`, and `n` plus their count for its border."""

    score = "object_f1"
    extra_outputs = 1

    @property
    def outputs(self) -> tuple[str, ...]:
        return (*self.scheme.names, "border")

    @property
    def dtype(self) -> type[np.integer]:
        return np.uint8 if self.scheme.num_classes < 128 else np.uint16

    @property
    def foreground(self) -> list[int]:
        return list(range(1, self.scheme.num_classes))

    def output_pixels(self, class_pixels: Sequence[int]) -> Sequence[int]:
        return [*class_pixels, round(_BORDER_SHARE * sum(class_pixels[1:]))]

    def truth(self, sample: Sample) -> Labels:
        from skimage.measure import label

        stored, mask = sample.stored, sample.mask
        if stored is None:
            values = mask
        elif stored.regions:
            values, count = np.zeros(stored.outline().pixels.shape[:2], np.int32), 0
            for _, box, inside, is_object in stored.regions:
                parts, found = (inside, 1) if is_object else label(inside, return_num=True)
                values[box][inside] = count + parts[inside].astype(np.int32)
                count += found
        else:
            values = stored.relabel(np.arange(1, len(stored.labels) + 1, dtype=np.int32))
        values = resize_nearest(values, (mask.shape[0], mask.shape[1]))
        values = np.where((mask > 0) & (mask != self.scheme.ignore_index), values, 0)
        is_numbered = stored is not None and (self.scheme.numbered or stored.regions)
        return Labels(mask, (values if is_numbered else label(values)).astype(np.int32))

    def target(self, truth: Labels) -> np.ndarray:
        import cv2

        assert truth.detail is not None
        numbers, target = truth.detail.astype(np.float32), truth.classes.astype(self.dtype)
        is_border = cv2.erode(numbers, _BORDER) != cv2.dilate(numbers, _BORDER)
        target[is_border & (numbers > 0)] = self.scheme.num_classes
        target[truth.classes == self.scheme.ignore_index] = self.ignore_index
        return target

    def decide(self, logits: np.ndarray) -> np.ndarray:
        chances = self.probabilities(logits)
        insides = chances[..., 1:-1]
        is_border = insides.sum(axis=-1) < _INSIDE_ODDS * chances[..., -1]
        decided = 1 + insides.argmax(axis=-1) + insides.shape[-1] * is_border
        return np.where(chances[..., 0] < _MOST_BACKGROUND, decided, 0).astype(self.dtype)

    def result(self, decided: np.ndarray) -> Labels:
        kinds = self.scheme.num_classes - 1
        numbers, count = ndimage.label((decided > 0) & (decided <= kinds))
        count = _keep(numbers, pixel_counts(numbers, count) >= _LEAST_PIXELS)
        for top, left in itertools.product(*(range(0, side, _TILE) for side in decided.shape)):
            count = _grow(numbers, decided, top, left, count)
        areas = pixel_counts(numbers, count)
        speck = _SPECK * np.median(areas[1:]) if count else 0
        count = _keep(numbers, areas >= max(speck, _LEAST_PIXELS))
        votes = np.zeros((count + 1, kinds), np.int32)
        for own, given in zip(strips(numbers), strips(decided), strict=True) if kinds > 1 else ():
            np.add.at(votes, (own[own > 0], (given[own > 0] - 1) % kinds), 1)
        classes = (1 + votes.argmax(axis=1)).astype(self.scheme.dtype)
        classes[0] = 0
        plane = decided.astype(self.scheme.dtype, copy=False)
        for own, part in zip(strips(numbers), strips(plane), strict=True):
            part[:] = classes[own]
        return Labels(plane, numbers)

    def stacked(self, results: Sequence[Labels]) -> Labels:
        """The objects of each slice are numbered on from those of the slice before."""
        stack, count = Labels.stacked(results), 0
        assert stack.detail is not None
        for numbers in stack.detail:
            numbers[numbers > 0] += count
            count = max(count, int(numbers.max()))
        return stack

    def as_array(self, result: Labels) -> np.ndarray:
        assert result.detail is not None
        return result.detail

    def class_logits(self, logits: np.ndarray, truth: Labels) -> np.ndarray:
        """The border counts for the likeliest class."""
        insides = logits[..., 1:-1]
        best = insides.max(axis=-1, keepdims=True)
        gain = np.logaddexp(best, logits[..., -1:]) - best
        return np.concatenate([logits[..., :1], insides + gain], axis=-1)

    def drop_small(self, result: Labels, least: float) -> Labels:
        assert result.detail is not None
        _keep(result.detail, pixel_counts(result.detail, int(result.detail.max())) >= least)
        result.classes[result.detail == 0] = 0
        return result

    def scorer(self, ignore_index: int) -> PixelScorer:
        return ObjectScorer(self.scheme.names, ignore_index=ignore_index)


def _keep(numbers: np.ndarray, is_kept: np.ndarray) -> int:
    """Drops the other objects in place, numbers the rest from 1, and returns how many they are."""
    is_kept[0] = False
    renumbered = (np.cumsum(is_kept) * is_kept).astype(numbers.dtype)
    for part in strips(numbers):
        part[:] = renumbered[part]
    return int(is_kept.sum())


def _grow(numbers: np.ndarray, decided: np.ndarray, top: int, left: int, count: int) -> int:
    """Gives each foreground pixel of a tile to the nearest object, and returns their new count.

    Foreground with no inside is an object of its own. The next tile sees it in its margin.
    """
    from skimage.segmentation import watershed

    window = tuple(slice(max(at - _MARGIN, 0), at + _TILE + _MARGIN) for at in (top, left))
    core = tuple(slice(min(at, _MARGIN), min(at, _MARGIN) + _TILE) for at in (top, left))
    own = numbers[window]
    is_open = (decided[window] > 0) & (own == 0)
    if not is_open.any():
        return count
    near = is_open | (ndimage.binary_dilation(is_open) & (own > 0))
    grown = watershed(np.zeros(own.shape, np.uint8), own * near, mask=near)
    lone, found = ndimage.label(is_open & (grown == 0))
    grown[lone > 0] = count + lone[lone > 0]
    np.copyto(own[core], grown[core], where=is_open[core])
    return count + found
