"""The 3D patches that each epoch draws from volumes, at a common spacing."""

from __future__ import annotations

import collections
import dataclasses
import math
import threading
from collections.abc import Mapping, Sequence
from typing import Any

import cv2
import numpy as np

from tfrobust.core.guards.batch_loader import LoadedSample
from tfrobust.core.liveness import watch
from tfrobust.faults import Fault
from tfrobust.segmentation.data import Pair, SurveyedPair
from tfrobust.segmentation.data.images.resizing import (
    resample_volume,
    resampled_shape,
    resize_nearest,
)
from tfrobust.segmentation.inputs.array_store import ArrayStore
from tfrobust.segmentation.inputs.augmentation import Augmentation, Wanted
from tfrobust.segmentation.inputs.loader import Loader, as_given
from tfrobust.segmentation.inputs.source import Recipe, WindowSource

_MOST_VOXELS_SEARCHED = 2**20
# Warping blurs an image and frays its labels, which costs small structures much.
_WARPED_SHARE = 0.3


@dataclasses.dataclass(frozen=True, slots=True)
class Case(SurveyedPair):
    """A whole volume, with its usable slices."""

    slices: tuple[Pair, ...] = ()

    @property
    def shape(self) -> tuple[int, int, int]:
        """Its slices, height and width."""
        return (self.slices[-1].slice or 0) + 1, self.height, self.width


def cases_of(pairs: Sequence[SurveyedPair]) -> list[Case]:
    """Joins the slices of each volume."""
    volumes = collections.defaultdict(list)
    for each in pairs:
        volumes[each.pair.image].append(each)
    cases = []
    for first, *others in volumes.values():
        pixels = sum(
            (collections.Counter(e.class_pixels) for e in others),
            collections.Counter(first.class_pixels),
        )
        whole, slices = dataclasses.replace(first.pair, slice=None), (first, *others)
        sizes = first.height, first.width
        cases.append(
            Case(whole, *sizes, dict(pixels), first.spacing, tuple(e.pair for e in slices))
        )
    return cases


class VolumeSource(WindowSource):
    """Patches of volumes. Each is resampled once, and kept in memory or on disk.

    A slice whose mask cannot be used is ignored, and any other fault costs its volume.
    """

    def __init__(
        self,
        loader: Loader,
        pairs: Sequence[SurveyedPair],
        recipe: Recipe,
        rejected: Mapping[Pair, Fault],
        *,
        spacing: Sequence[float] | None,
        store: ArrayStore,
    ) -> None:
        self._spacing, self._store = spacing, store
        self._cases = {case.pair: case for case in cases_of(pairs)}
        self._warnings: dict[Pair, tuple[Fault, ...]] = {}
        self._resampling = threading.Lock()  # A large volume takes gigabytes meanwhile.
        used = {pair.image for pair in self._cases}
        lost = {pair.image: pair for pair in rejected if pair.image not in used}
        cases = list(self._cases.values())
        super().__init__(loader, cases, recipe, {pair: rejected[pair] for pair in lost.values()})

    def _size_of(self, each: SurveyedPair) -> Any:
        case = self._cases[each.pair]
        return resampled_shape(case.shape, case.spacing, self._spacing)

    def _window(self, pair: Pair, random: np.random.Generator, is_wanted: Wanted) -> LoadedSample:
        image, target = self._store.get(pair, lambda: self._resampled(self._cases[pair]))
        patch = cut_patch(
            image, target, self.recipe.window, self.recipe.augmentation, random, is_wanted
        )
        return LoadedSample(patch, self._warnings.get(pair, ()))

    def _resampled(self, case: Case) -> tuple[np.ndarray, np.ndarray]:
        loader, task = self._loader, self._loader.task
        with watch.may_be_slow(), self._resampling:
            volume = loader.read_volume(case.slices)
            target = np.full(volume.image.shape[:3], task.ignore_index, task.dtype)
            with loader.noting(case.pair):
                for pair in case.slices:
                    target[pair.slice] = task.target(task.truth(loader.read(pair)))
            self._warnings[case.pair] = tuple(map(as_given, volume.warnings))
            shape = resampled_shape(target.shape, case.spacing, self._spacing)
            return resample_volume(volume.image, shape), resize_nearest(target, shape)


def cut_patch(
    image: np.ndarray,
    target: np.ndarray,
    size: Sequence[int],
    augmentation: Augmentation,
    random: np.random.Generator,
    is_wanted: Wanted,
) -> tuple[np.ndarray, np.ndarray]:
    """Returns a random patch. Every slice is turned and scaled alike, and edges are mirrored."""
    zoom = math.exp(random.uniform(*np.log(augmentation.scale)))
    angle = math.radians(random.uniform(-augmentation.rotation, augmentation.rotation))
    if random.random() > _WARPED_SHARE:
        zoom, angle = 1.0, 0.0
    covered = np.divide(size, (1, zoom, zoom))
    point = random.uniform(0, target.shape)
    if is_wanted is not None:
        step = math.ceil((target.size / _MOST_VOXELS_SEARCHED) ** (1 / 3))
        if len(places := np.argwhere(is_wanted(target[::step, ::step, ::step]))):
            point = random.choice(places) * step + 0.5 + random.uniform(-0.3, 0.3, 3) * covered
    centre = np.median([covered / 2, point, target.shape - covered / 2], axis=0)
    may_flip = augmentation.flip_vertical, augmentation.flip_horizontal
    down, across = (-1 if may and random.random() < 0.5 else 1 for may in may_flip)
    cosine, sine = math.cos(angle) / zoom, math.sin(angle) / zoom
    turn = np.array([[cosine * across, sine * down], [-sine * across, cosine * down]])
    corner = centre[:0:-1] - 0.5 - turn @ (np.array(size[:0:-1]) - 1) / 2
    matrix = np.column_stack([turn, corner.round() if (zoom, angle) == (1, 0) else corner])
    first = round(centre[0] - size[0] / 2)
    slices = [
        cv2.borderInterpolate(first + n, len(target), cv2.BORDER_REFLECT) for n in range(size[0])
    ]

    def warp(plane: np.ndarray, method: int) -> np.ndarray:
        flags = method | cv2.WARP_INVERSE_MAP
        return cv2.warpAffine(plane, matrix, size[:0:-1], None, flags, cv2.BORDER_REFLECT)

    bands = [
        [warp(image[n, ..., band], cv2.INTER_LINEAR) for n in slices]
        for band in range(image.shape[3])
    ]
    patch = np.moveaxis(np.array(bands, np.float32), 0, -1)
    if strength := augmentation.colour:
        mean, spread = patch.mean(axis=(0, 1, 2)), patch.std(axis=(0, 1, 2))
        contrast, brightness = random.uniform(-strength, strength, (2, len(mean)))
        patch = (patch - mean) * (1 + contrast) + mean + spread * brightness
    return patch, np.array([warp(target[n], cv2.INTER_NEAREST) for n in slices])
