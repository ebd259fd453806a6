"""Crops of images with the features of a frozen encoder, which are computed once for each image."""

from __future__ import annotations

import hashlib
import itertools
from collections.abc import Callable, Hashable, Mapping, Sequence

import keras
import numpy as np
import tensorflow as tf

from tfrobust.core.guards.batch_loader import LoadedSample
from tfrobust.core.liveness import watch
from tfrobust.faults import Fault
from tfrobust.segmentation.data import Pair, SurveyedPair
from tfrobust.segmentation.inputs.array_store import ArrayStore
from tfrobust.segmentation.inputs.augmentation import Wanted, recoloured
from tfrobust.segmentation.inputs.loader import Loader
from tfrobust.segmentation.inputs.source import Recipe, WindowSource
from tfrobust.segmentation.networks.encoders.dinov2 import STRIDE

_MOST_TOKENS_ACROSS = 48  # As in a tile of prediction.


class Features:
    """An encoder that knows each image by its pixels, so that validation finds them too."""

    def __init__(self, encoder: keras.Model, store: ArrayStore) -> None:
        self.width: int = encoder.output.shape[-1]
        self._store = store
        self._encode = tf.function(
            lambda images: tf.cast(encoder(images, training=False), tf.float16),
            input_signature=[tf.TensorSpec(encoder.input.shape)],
            autograph=False,
        )

    def of(self, image: Callable[[], np.ndarray], key: Hashable) -> np.ndarray:
        """Returns the features that `key_of` an image names. It is read only if they are new."""
        return self._store.get(key, lambda: [self._computed(image())])[0]

    def _computed(self, image: np.ndarray) -> np.ndarray:
        """A large image is cut into equal tiles."""
        grid = [-(-side // STRIDE) for side in image.shape[:2]]
        edges = (np.linspace(0, n, 1 - n // -_MOST_TOKENS_ACROSS).round().astype(int) for n in grid)
        features = np.empty((*grid, self.width), np.float16)
        for (top, bottom), (left, right) in itertools.product(*map(itertools.pairwise, edges)):
            tile = image[top * STRIDE : bottom * STRIDE, left * STRIDE : right * STRIDE]
            features[top:bottom, left:right] = self._encode(tile[None].astype(np.float32))[0]
            watch.beat()
        return features


def key_of(image: np.ndarray) -> Hashable:
    """Returns what tells an (H, W, C) image from all others."""
    return image.shape, hashlib.sha256(np.ascontiguousarray(image, np.float32).data).digest()


class FeatureSource(WindowSource):
    """Gives `((image, features), mask)`. A crop lies on their grid, and is mirrored with them.

    Args:
        features: The encoder.
        resized: What prediction does to an image's size, so that both meet the same features.
    """

    def __init__(
        self,
        loader: Loader,
        pairs: Sequence[SurveyedPair],
        recipe: Recipe,
        rejected: Mapping[Pair, Fault],
        *,
        features: Features,
        resized: Callable[[np.ndarray], np.ndarray],
    ) -> None:
        super().__init__(loader, pairs, recipe, rejected)
        self._features, self._resized = features, resized
        self._keys: dict[Pair, Hashable] = {}
        self._grid = np.floor_divide(recipe.window, STRIDE)
        image, mask = self.spec
        self.spec = (image, tf.TensorSpec((*self._grid, features.width), tf.float16)), mask

    def features_of(self, pair: Pair) -> np.ndarray:
        """Returns the features of a pair's image, or raises `FaultError`."""

        def image() -> np.ndarray:
            return self._resized(self._loader.read(pair).image)

        if pair in self._keys:
            return self._features.of(image, self._keys[pair])
        pixels = image()
        self._keys[pair] = key_of(pixels)
        return self._features.of(lambda: pixels, self._keys[pair])

    def _window(self, pair: Pair, random: np.random.Generator, is_wanted: Wanted) -> LoadedSample:
        loaded = self._loader.load(pair, self.recipe.resize and self._sizes[pair])
        tokens, changes = self.features_of(pair), self.recipe.augmentation
        point = random.uniform(0, tokens.shape[:2])
        if is_wanted and len(places := np.argwhere(is_wanted(loaded.mask[::4, ::4]))):
            point = random.choice(places) * 4 / STRIDE + random.uniform(-0.3, 0.3, 2) * self._grid
        room = np.maximum(tokens.shape[:2] - self._grid, 0)
        corner = np.clip((point - self._grid / 2).round(), 0, room).astype(int)
        may_flip = changes.flip_vertical, changes.flip_horizontal
        down, across = (-1 if may and random.random() < 0.5 else 1 for may in may_flip)

        def cut(array: np.ndarray, stride: int, fill: float) -> np.ndarray:
            (top, left), (height, width) = corner * stride, self._grid * stride
            part = array[top : top + height, left : left + width]
            window = np.full((height, width, *array.shape[2:]), fill, array.dtype)
            window[: part.shape[0], : part.shape[1]] = part
            return window[::down, ::across]

        image = cut(loaded.image, STRIDE, 0)
        if changes.colour and image.shape[2] <= 4:
            pixels = np.ascontiguousarray(image, "uint8" if image.dtype == "uint8" else "f")
            (image,) = recoloured([pixels], changes.colour, random)
        mask = cut(loaded.mask, STRIDE, self._loader.task.ignore_index)
        return LoadedSample((image, cut(tokens, 1, 0), mask), loaded.warnings)
