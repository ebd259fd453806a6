"""Trains and validates a model whose encoder is frozen, on features that are computed once."""

from __future__ import annotations

import contextlib
import functools
import time

import keras
import numpy as np
import tensorflow as tf

from tfrobust.core.liveness import watch
from tfrobust.faults import FaultError, counted, say
from tfrobust.segmentation.inputs.features import Features, FeatureSource, key_of
from tfrobust.segmentation.learner.config import LearnerConfig
from tfrobust.segmentation.learner.data import Data
from tfrobust.segmentation.networks import lone_images
from tfrobust.segmentation.networks.frozen import Halves, halves_of
from tfrobust.segmentation.predict.predictor import Predictor
from tfrobust.segmentation.predict.preparation import Preparation
from tfrobust.segmentation.predict.runtimes import Runtime

_SECONDS_BETWEEN_LINES = 30


class FrozenEncoder:
    """The two halves of a model, and the features that pass between them.

    Attributes:
        decoder: The part that learns, from images and their features to logits.
        predictor: Predicts as the whole model does, from the features that are kept.
    """

    def __init__(
        self, halves: Halves, config: LearnerConfig, data: Data, preparation: Preparation
    ) -> None:
        self.decoder, self.preparation = halves.decoder, preparation
        self.features = Features(halves.encoder, data.store)
        self._data, self._flips = data, config.average_flips
        call = self.decoder
        if lone_images.are_slow():
            call = functools.partial(lone_images.at_least_two, self.decoder)
        self._decode = tf.function(
            lambda *inputs: call(inputs, training=False),
            input_signature=[tf.TensorSpec(each.shape) for each in self.decoder.inputs],
            autograph=False,
        )
        shapes = tuple(halves.encoder.input.shape), tuple(self.decoder.output.shape)
        runtime = Runtime(self._run, *shapes, preparation)
        self.predictor = Predictor(runtime, tile_size=config.tile_size)

    @classmethod
    def of(
        cls, model: keras.Model, config: LearnerConfig, data: Data, preparation: Preparation
    ) -> FrozenEncoder | None:
        """Returns `None` unless the model has such an encoder, and crops keep to its grid."""
        if config.rotation or config.scale != (1, 1) or data.datasets:
            return None
        with model.distribute_strategy.scope():
            halves = halves_of(model)
        return halves and cls(halves, config, data, preparation)

    def compute(self, source: FeatureSource) -> float:
        """Computes the features of the training and validation images. Returns the time of one."""
        pairs = [each.pair for split in ("train", "val") for each in self._data.pairs(split)]
        say(f"Computing the encoder's features of {counted(len(pairs), 'image')}, once")
        began = said = time.monotonic()
        for done, pair in enumerate(pairs, 1):
            # Training names a pair that fails.
            with contextlib.suppress(FaultError), watch.reading(pair.id.files):
                source.features_of(pair)
            watch.beat()
            if time.monotonic() - said > _SECONDS_BETWEEN_LINES:
                said = time.monotonic()
                say(f"Features: {done:,} of {len(pairs):,}")
        return (time.monotonic() - began) / len(pairs)

    def _run(self, images: np.ndarray) -> np.ndarray:
        logits = self._logits(images[0])
        if self._flips:
            logits = (logits + self._logits(images[0, :, ::-1])[:, :, ::-1]) / 2
        return logits

    def _logits(self, image: np.ndarray) -> np.ndarray:
        features = self.features.of(lambda: image, key_of(image))
        return self._decode(image[None], features[None].astype(np.float32)).numpy()
