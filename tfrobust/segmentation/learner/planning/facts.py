"""What the rules know of a data set: the survey, and the shapes in a sample of its masks."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence

import numpy as np

from tfrobust.core.liveness import watch
from tfrobust.faults import FaultError
from tfrobust.segmentation.data import DatasetSummary, ReadLimits, SurveyedPair, read_pair
from tfrobust.segmentation.inputs import class_pixels, typical_size
from tfrobust.segmentation.tasks import task_of

_MOST_MASKS, _MOST_PIXELS = 48, 2**26
_ALIKE = 3


@dataclasses.dataclass(frozen=True, kw_only=True)
class ClassFacts:
    """One class that the sampled masks hold.

    Attributes:
        name: Its name.
        share: Its share of the labelled training pixels.
        presence: The share of the sampled masks that hold it.
        width: Twice its area over its outline: the width of a stripe, or the radius of a disc.
        offset: How far its pixels lie, on average, below and to the right of the image's centre,
            as shares of the height and the width.
    """

    name: str
    share: float
    presence: float
    width: float
    offset: tuple[float, float]


@dataclasses.dataclass(frozen=True, kw_only=True)
class DataFacts:
    """The training split.

    Attributes:
        samples: How many pairs it has.
        pixels: How many pixels they have in all.
        size: Their median height and width.
        is_one_size: Whether nine in ten are within three times that size, either way.
        bands: The channels of an image.
        classes: The classes in the sampled masks. The border of objects is one too.
        held_out: How many pairs the other splits have.
        has_objects: Whether the task is to tell objects apart.
    """

    samples: int
    pixels: int
    size: tuple[int, int]
    is_one_size: bool
    bands: int
    classes: Sequence[ClassFacts]
    held_out: int = 0
    has_objects: bool = False


def measure_data(survey: DatasetSummary, limits: ReadLimits) -> DataFacts:
    """Returns the facts of the training split. The same files always give the same facts."""
    pairs, task = survey.split("train"), task_of(survey.scheme)
    names = max(survey.scheme.names, task.outputs, key=len)
    size, sizes = typical_size(pairs), np.array([(each.height, each.width) for each in pairs])
    counts = class_pixels(pairs, len(names))
    area, outline, moments = np.zeros(len(names)), np.zeros(len(names)), np.zeros((len(names), 2))
    holders, masks = np.zeros(len(names)), 0
    for mask in _masks(survey, pairs, counts, limits):
        masks += 1
        outline += _outlines(mask, len(names))
        for label in np.unique(mask[mask < len(names)]):
            inside = mask == label
            holders[label] += 1
            area[label] += np.count_nonzero(inside)
            for axis, length in enumerate(mask.shape):
                places = (np.arange(length) + 0.5) / length - 0.5
                moments[label, axis] += np.count_nonzero(inside, axis=1 - axis) @ places
    totals = np.where(
        counts.any(axis=0), counts.sum(axis=0), area / max(area.sum(), 1) * counts.sum()
    )
    return DataFacts(
        held_out=len(survey.pairs) - len(pairs),
        has_objects=survey.scheme.task == "objects",
        samples=len(pairs),
        pixels=int(sizes.prod(axis=1).sum()),
        size=size,
        is_one_size=bool((abs(np.log(sizes / size)) < np.log(_ALIKE)).all(axis=1).mean() >= 0.9),
        bands=survey.image_format.channels,
        classes=[
            ClassFacts(
                name=names[label],
                share=float(totals[label] / max(counts.sum(), 1)),
                presence=float(holders[label] / masks),
                width=float(min(2 * area[label] / max(outline[label], 1), *size)),
                offset=tuple((moments[label] / area[label]).tolist()),
            )
            for label in np.flatnonzero(area)
        ],
    )


def _masks(
    survey: DatasetSummary, pairs: Sequence[SurveyedPair], counts: np.ndarray, limits: ReadLimits
) -> Iterator[np.ndarray]:
    """Yields masks that hold more than one class. Training will name a pair that fails here."""
    order = np.random.default_rng(0).permutation(len(pairs)).tolist()
    order.sort(key=lambda number: np.count_nonzero(counts[number]) < 2)
    pixels, task = 0, task_of(survey.scheme)
    for each in (pairs[number] for number in order[:_MOST_MASKS]):
        if pixels < _MOST_PIXELS:
            pixels += each.height * each.width
            with contextlib.suppress(FaultError):
                with watch.reading(each.pair.id.files):
                    sample = read_pair(each.pair, survey.scheme, survey.image_format, limits)
                yield task.shown(task.target(task.truth(sample)))


def _outlines(mask: np.ndarray, classes: int) -> np.ndarray:
    """Returns the length of each class's border with the others."""
    crossings = np.zeros(classes)
    for first, second in (mask[1:], mask[:-1]), (mask[:, 1:], mask[:, :-1]):
        differs = first != second
        for side in first, second:
            crossings += np.bincount(side[differs], minlength=classes)[:classes]
    return crossings * np.pi / 4  # A slanted line crosses both rows and columns.
