"""From surveyed pairs to guarded batches."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Mapping, Sequence

import numpy as np
import tensorflow as tf

from tfrobust.corpus import Pair, SurveyedPair
from tfrobust.faults import Fault, FaultError, FaultLog, FaultPolicy
from tfrobust.guards import SourceNote, Warned, guarded_map, note_source
from tfrobust.guards.shutdown import before_exit
from tfrobust.inputs.augmentation import Augmentation, Size, cut_window
from tfrobust.inputs.loader import Loader, as_given, class_pixels
from tfrobust.inputs.sampling import ANY_CLASS, Sampler

_MOST_THREADS = 16
_ALIGNMENT = 64


@dataclasses.dataclass(frozen=True, kw_only=True)
class Recipe:
    """How pairs become samples of one size.

    Attributes:
        window: The height and width of a sample.
        resize: The size that each pair is given before the window is cut.
        crops: How many windows a pair gives in an epoch. `None` stands for as many as cover it.
        rare_share: The share of windows that go to rare classes.
        multiple: Extra windows round the length of an epoch up to a multiple of this.
        augmentation: The random changes.
        shuffle: Whether each epoch has an order of its own.
        seed: Where all randomness comes from.
    """

    window: Size
    resize: Size | None = None
    crops: int | None = 1
    rare_share: float = 0.0
    multiple: int = 1
    augmentation: Augmentation = dataclasses.field(default_factory=Augmentation)
    shuffle: bool = True
    seed: int = 0


class Feed:
    """The samples of each epoch. They depend on its number and the recipe alone.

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
        self._epoch = 0
        self._is_plain = recipe.augmentation == Augmentation()
        survey = loader.survey
        self._dtype = tf.uint8 if survey.image_format.dtype == "uint8" else tf.float32
        areas = np.prod([recipe.resize or (each.height, each.width) for each in pairs], axis=1)
        self._sampler = Sampler(
            crops=np.full(len(pairs), recipe.crops or areas / np.prod(recipe.window)),
            nbytes=areas * (survey.image_format.channels * self._dtype.size + 1),
            class_pixels=class_pixels(pairs, survey.scheme.num_classes),
            rare_share=recipe.rare_share,
            multiple=recipe.multiple,
            shuffle=recipe.shuffle,
            seed=recipe.seed,
        )

    def __len__(self) -> int:
        """Returns the number of samples in an epoch, if no more pairs fail."""
        return len(self._sampler)

    def batches(
        self, size: int, *, fault_log: FaultLog | None = None, policy: FaultPolicy | None = None
    ) -> tf.data.Dataset:
        """Returns float32 images and int32 masks. Each pass over them is the next epoch."""
        survey, window = self._loader.survey, self.recipe.window
        samples: tf.data.Dataset = guarded_map(
            self._source(),
            lambda _image, _mask, draw: self.sample(draw),
            output_signature=(
                tf.TensorSpec((*window, survey.image_format.channels), self._dtype),
                tf.TensorSpec(window, survey.scheme.dtype),
            ),
            num_parallel_calls=min(os.cpu_count() or 1, _MOST_THREADS),
            fault_log=fault_log,
            policy=policy,
        )
        return samples.batch(size).map(_widened, 2, deterministic=True).prefetch(2)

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

    def sample(self, draw: np.ndarray) -> Warned:
        """Returns the image and mask of one draw, or raises `FaultError`."""
        _, wanted_class, seed = draw.tolist()
        pair = self.pair_of(draw)
        if pair in self._rejected:
            raise FaultError(self._rejected[pair])
        loaded = self._loader.load(pair, self.recipe.resize)
        if self._is_plain and loaded.mask.shape == self.recipe.window:
            return Warned((loaded.image, loaded.mask), loaded.warnings)
        window = cut_window(
            loaded.image,
            loaded.mask,
            size=self.recipe.window,
            augmentation=self.recipe.augmentation,
            random=np.random.default_rng(seed),
            wanted_class=None if wanted_class == ANY_CLASS else wanted_class,
        )
        return Warned(window, loaded.warnings)

    def _source(self) -> tf.data.Dataset:
        """Returns the two paths and the draw of each sample. A pass is planned as it begins."""
        files = [(pair.image, pair.mask) for pair in self._pairs]
        paths = np.array([list(map(os.fsencode, each)) for each in files], dtype=object)
        length = len(self) + len(self._rejected)

        def plan() -> tuple[np.ndarray, ...]:
            draws = self.draws(self._epoch)
            self._epoch += 1
            return paths[draws[:, 0], 0], paths[draws[:, 0], 1], draws

        def one_pass(_: tf.Tensor) -> tf.data.Dataset:
            images, masks, draws = tf.numpy_function(plan, [], (tf.string, tf.string, tf.int64))
            columns = tf.reshape(images, [-1]), tf.reshape(masks, [-1]), tf.reshape(draws, [-1, 3])
            return tf.data.Dataset.from_tensor_slices(columns)

        source = tf.data.Dataset.from_tensors(0).flat_map(_unconverted(one_pass))
        note = SourceNote(
            faults=[as_given(fault) for fault in self._loader.survey.faults],
            set_epoch=self._set_epoch,
            samples=len(self._pairs),
            files=list(dict.fromkeys(path for each in files for path in each)),
        )
        return note_source(source.apply(tf.data.experimental.assert_cardinality(length)), note)

    def _set_epoch(self, epoch: int) -> None:
        self._epoch = epoch


_unconverted = tf.autograph.experimental.do_not_convert


@_unconverted
def _widened(images: tf.Tensor, masks: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Casts a batch in NumPy, whose huge pages spare the page faults that slow `tf.cast`."""
    wide = tf.numpy_function(_widen, [images, masks], (tf.float32, tf.int32), stateful=False)
    return tf.ensure_shape(wide[0], images.shape), tf.ensure_shape(wide[1], masks.shape)


@before_exit()
def _widen(images: np.ndarray, masks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return _aligned_copy(images, np.dtype(np.float32)), _aligned_copy(masks, np.dtype(np.int32))


def _aligned_copy(array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Returns a copy that TensorFlow can take over without copying it again."""
    size = array.size * dtype.itemsize
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT
    copy = memory[start : start + size].view(dtype).reshape(array.shape)
    copy[...] = array
    return copy
