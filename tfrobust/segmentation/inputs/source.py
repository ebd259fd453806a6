"""The windows that each epoch draws from surveyed pairs."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tfrobust.core.guards import LoadedSample
from tfrobust.faults import Fault, FaultError, SampleId
from tfrobust.faults.bias import Census
from tfrobust.segmentation.data import Pair, SurveyedPair
from tfrobust.segmentation.data.geometry import Size
from tfrobust.segmentation.data.images.resizing import resized_size
from tfrobust.segmentation.inputs.augmentation import Augmentation, Wanted, cut_window
from tfrobust.segmentation.inputs.loader import Loader, as_given, class_pixels
from tfrobust.segmentation.inputs.own_augmentation import Augment, augmented
from tfrobust.segmentation.inputs.sampling import ANY_CLASS, Sampler


@dataclasses.dataclass(frozen=True, kw_only=True)
class Recipe:
    """How pairs become samples of one size.

    Attributes:
        window: The height and width of a sample, after its slices if it is a volume.
        resize: The size that each pair is given before the window is cut.
        resize_from: The size for which `resize` holds. Other sizes change by the same factor.
        crops: How many windows a pair gives in an epoch. `None` stands for as many as cover it.
        rare_share: The share of windows that go to rare classes.
        multiple: Extra windows round the length of an epoch up to a multiple of this.
        augmentation: The random changes.
        augment: The user's own changes, which come after those. They need `widened`.
        shuffle: Whether each epoch has an order of its own.
        seed: Where all randomness comes from.
        widened: Whether images are float32 and masks int32. If not, bytes stay bytes, which leaves
            a quarter as much to copy to a device. Keras widens them there.
    """

    window: tuple[int, ...]
    resize: Size | None = None
    resize_from: Size | None = None
    crops: int | None = 1
    rare_share: float = 0.0
    multiple: int = 1
    augmentation: Augmentation = dataclasses.field(default_factory=Augmentation)
    augment: Augment | None = None
    shuffle: bool = True
    seed: int = 0
    widened: bool = True


class WindowSource:
    """The source that `guarded_batches` reads: windows of images and their masks.

    The samples of an epoch depend on its number and the recipe alone.

    Args:
        loader: What reads the pairs.
        pairs: The pairs to draw from.
        recipe: How to draw and cut them.
        rejected: Pairs that are known to be bad. Each is dropped once in every epoch, unread, so
            that a run counts it as it counts any other.
    """

    def __init__(
        self,
        loader: Loader,
        pairs: Sequence[SurveyedPair],
        recipe: Recipe,
        rejected: Mapping[Pair, Fault],
    ) -> None:
        self.recipe = recipe
        self._loader = loader
        self._pairs = [*(each.pair for each in pairs), *rejected]
        self._rejected = rejected
        self._is_plain = recipe.augmentation == Augmentation() and recipe.augment is None
        survey = loader.survey
        channels, depth = survey.image_format.channels, survey.image_format.dtype
        is_bytes = depth == "uint8" and not recipe.widened
        self.spec: tuple[Any, ...] = (
            tf.TensorSpec((*recipe.window, channels), tf.uint8 if is_bytes else tf.float32),
            tf.TensorSpec(recipe.window, tf.int32 if recipe.widened else loader.task.dtype),
        )
        self.total = len(self._pairs)
        self.files: Sequence[str] = list(
            dict.fromkeys(path for pair in self._pairs for path in (pair.image, pair.mask))
        )
        self.faults: Sequence[Fault] = [as_given(fault) for fault in survey.faults]
        self.epoch = 0
        self._sizes = {each.pair: self._size_of(each) for each in pairs}
        areas = np.prod([self._sizes[each.pair] for each in pairs], axis=1)
        self._sampler = Sampler(
            crops=np.full(len(pairs), recipe.crops or areas / np.prod(recipe.window)),
            nbytes=areas * (channels * (1 if depth == "uint8" else 4) + 1),
            class_pixels=class_pixels(pairs, survey.scheme.num_classes),
            rare_share=recipe.rare_share,
            multiple=recipe.multiple,
            shuffle=recipe.shuffle,
            seed=recipe.seed,
        )

    def __len__(self) -> int:
        """Returns the number of samples in an epoch, if no more pairs fail."""
        return len(self._sampler)

    def draws(self, epoch: int) -> np.ndarray:
        """Returns the argument of `sample` for each sample of an epoch."""
        draws = self._sampler.draws(epoch)
        lost = np.zeros((len(self._rejected), draws.shape[1]), draws.dtype)
        lost[:, 0] = np.arange(len(self._pairs) - len(lost), len(self._pairs))
        places = np.linspace(0, len(draws), len(lost), endpoint=False).astype(int)
        return np.insert(draws, places, lost, axis=0)

    def pair_of(self, draw: np.ndarray) -> Pair:
        """Returns the pair that a draw reads."""
        return self._pairs[int(draw[0])]

    def identify(self, number: int) -> SampleId:
        """Returns the identity of a pair, by the number with which its draws begin."""
        return self._pairs[number].id

    def census(self) -> Census:
        """Returns each pair with the classes in its mask, where that could be read."""
        return self._loader.census(self._pairs)

    def have_failed(self, draws: np.ndarray) -> np.ndarray:
        """Returns which draws read a pair that is known to be bad."""
        bad = {*self._rejected, *self._loader.failures.copy()}
        return np.array([pair in bad for pair in self._pairs])[draws[:, 0]]

    def sample(self, draw: np.ndarray) -> LoadedSample:
        """Returns the image and mask of one draw, or raises `FaultError`."""
        _, wanted_class, seed = draw.tolist()
        pair = self.pair_of(draw)
        if pair in self._rejected:
            raise FaultError(self._rejected[pair])
        holds = functools.partial(self._loader.task.holds, index=wanted_class)
        return self._window(
            pair, np.random.default_rng(seed), None if wanted_class == ANY_CLASS else holds
        )

    def _size_of(self, each: SurveyedPair) -> Any:
        """Returns the size of a pair from which windows are cut."""
        return resized_size((each.height, each.width), self.recipe.resize, self.recipe.resize_from)

    def _window(self, pair: Pair, random: np.random.Generator, is_wanted: Wanted) -> LoadedSample:
        loaded = self._loader.load(pair, self.recipe.resize and self._sizes[pair])
        if self._is_plain and loaded.mask.shape == self.recipe.window:
            return LoadedSample((loaded.image, loaded.mask), loaded.warnings)
        height, width = self.recipe.window
        window = cut_window(
            loaded.image,
            loaded.mask,
            size=(height, width),
            augmentation=self.recipe.augmentation,
            random=random,
            is_wanted=is_wanted,
        )
        if self.recipe.augment is not None:
            window = augmented(self.recipe.augment, *window, random)
        return LoadedSample(window, loaded.warnings)
