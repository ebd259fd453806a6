"""Reads the pairs of a survey, through a cache."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence

import numpy as np

from tfrobust.core.storage import original_path
from tfrobust.core.storage.known_good import KnownGood
from tfrobust.faults import Fault, FaultError, with_paths
from tfrobust.faults.bias import Census
from tfrobust.segmentation.data import (
    DatasetSummary,
    Pair,
    ReadLimits,
    Sample,
    SurveyedPair,
    read_pair,
)
from tfrobust.segmentation.data.geometry import Size
from tfrobust.segmentation.data.images.resizing import resize_nearest, resize_smoothly
from tfrobust.segmentation.data.layouts.folder_names import SPLITS
from tfrobust.segmentation.data.reader import UnlabelledImage, read_unlabelled, read_volume
from tfrobust.segmentation.inputs.cache import PixelCache
from tfrobust.segmentation.tasks import task_of


class Loader:
    """Turns pairs into pixels, which callers must not change. Thread-safe.

    Attributes:
        task: What makes targets of the masks.
        failures: The fault of each pair that could not be read, the last time that it was tried.
        known_good: Files of each split, and of `all`, that could be read at the start.
    """

    def __init__(self, survey: DatasetSummary, *, limits: ReadLimits, cache: PixelCache) -> None:
        self.survey, self.task = survey, task_of(survey.scheme)
        self.failures: dict[Pair, Fault] = {}
        self._limits = limits
        self._cache = cache
        self.known_good = {name: KnownGood() for name in (*SPLITS, "all")}
        for name, known_good in self.known_good.items():
            pairs = [each.pair for each in survey.pairs if name in ("all", each.pair.split)]
            known_good.add([path for pair in pairs for path in (pair.image, pair.mask)])

    def load(self, pair: Pair, size: Size | None = None) -> Sample:
        """Returns a pair at its own size or at `size`, with the task's target as its mask.

        Raises:
            FaultError: The pair cannot be used.
        """
        return self._cache.get((pair, size), lambda: self.for_training(self.read(pair), size))

    def read(self, pair: Pair) -> Sample:
        """Returns a pair as its files have it, and keeps nothing."""
        survey = self.survey
        kept = survey.masks.pop(pair.mask, None)
        with self.noting(pair):
            sample = read_pair(pair, survey.scheme, survey.image_format, self._limits, kept)
        return dataclasses.replace(sample, warnings=tuple(map(as_given, sample.warnings)))

    def read_volume(self, slices: Sequence[Pair]) -> UnlabelledImage:
        """Returns the image of a whole volume, given any of its slices."""
        whole = dataclasses.replace(slices[0], slice=None)
        with self.noting(whole):
            count = read_unlabelled(
                slices[0], self.survey.image_format, self._limits
            ).geometry.shape[0]
            parts = [dataclasses.replace(whole, slice=index) for index in range(count)]
            return read_volume(parts, self.survey.image_format, self._limits)

    def census(self, pairs: Sequence[Pair]) -> Census:
        """Returns each of `pairs` with the classes that the survey found in its mask."""
        survey = self.survey
        held = {each.pair.id: tuple(each.class_pixels) for each in survey.pairs}
        held |= {pair.id: classes for pair, classes in survey.rejected_classes.items()}
        return [(p.id, [survey.scheme.names[n] for n in held.get(p.id, ())]) for p in pairs]

    def for_training(self, sample: Sample, size: Size | None) -> Sample:
        """Returns a sample at `size`, with the task's target as its mask."""
        wanted = size or (sample.mask.shape[0], sample.mask.shape[1])
        target = self.task.target(self.task.truth(sample).map(lambda p: resize_nearest(p, wanted)))
        image = resize_smoothly(sample.image, wanted)
        return Sample(image, target, sample.warnings, sample.geometry.resized(wanted))

    @contextlib.contextmanager
    def noting(self, pair: Pair) -> Iterator[None]:
        """Notes in `failures` whether the block raises a `FaultError`."""
        try:
            yield
        except FaultError as error:
            self.failures[pair] = fault = as_given(error.fault)
            raise FaultError(fault) from None
        self.failures.pop(pair, None)


def as_given(fault: Fault) -> Fault:
    """Returns `fault` with URLs in place of the local copies of remote files."""
    return with_paths(fault, original_path)


def rejections(survey: DatasetSummary) -> dict[Pair, Fault]:
    """Returns each rejected pair, in the split that it would have had, with its error.

    Those that the user has excluded are not among them, since they count toward no limit.
    """
    rejected = list(survey.rejected.items())[: len(survey.rejected) - survey.excluded]
    return {pair: as_given(fault) for pair, fault in rejected}


def typical_size(pairs: Sequence[SurveyedPair]) -> Size:
    """Returns the median height and width."""
    sizes = [(each.height, each.width) for each in pairs]
    height, width = np.sort(sizes, axis=0)[len(sizes) // 2].tolist()
    return height, width


def class_pixels(pairs: Sequence[SurveyedPair], num_classes: int) -> np.ndarray:
    """Returns a row for each pair, of its pixels in each class."""
    counts = np.zeros((len(pairs), num_classes), np.int64)
    for row, each in zip(counts, pairs, strict=True):
        for label, pixels in each.class_pixels.items():
            if label < num_classes:
                row[label] = pixels
    return counts
