"""Times a training step of `unet` against the same architecture from stock Keras layers."""

from __future__ import annotations

import argparse
from collections.abc import Callable

import keras
import numpy as np

from benchmarks.timing import compare
from tfrobust import create_model

CLASSES = 2
STEPS = 5


def stock_unet(filters: int = 16, depth: int = 4) -> keras.Model:
    """Returns `unet` as a careful user would write it: no bias before normalisation."""

    def block(features: keras.KerasTensor, width: int) -> keras.KerasTensor:
        for _ in range(2):
            features = keras.layers.Conv2D(width, 3, padding="same", use_bias=False)(features)
            features = keras.layers.BatchNormalization(momentum=0.9, epsilon=1e-5)(features)
            features = keras.layers.ReLU()(features)
        return features

    images = keras.Input((None, None, 3))
    levels = [block(images, filters)]
    for level in range(1, depth + 1):
        levels.append(block(keras.layers.MaxPooling2D()(levels[-1]), filters * 2**level))
    features = keras.layers.Dropout(0.1)(levels.pop())
    for skip in reversed(levels):
        joined = keras.layers.Concatenate()([keras.layers.UpSampling2D()(features), skip])
        features = block(joined, skip.shape[-1])
    return keras.Model(images, keras.layers.Conv2D(CLASSES, 1)(features))


def steps(model: keras.Model, images: np.ndarray, masks: np.ndarray) -> Callable[[], object]:
    """Returns a function that trains `model` for a few steps."""
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    return lambda: [model.train_on_batch(images, masks) for _ in range(STEPS)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9)
    rounds = parser.parse_args().rounds
    random = np.random.default_rng(0)
    images = random.normal(size=(8, 128, 128, 3)).astype("float32")
    masks = random.integers(0, CLASSES, images.shape[:3])
    ours, peer = create_model("unet", num_classes=CLASSES), stock_unet()
    peer.set_weights(ours.get_weights())
    np.testing.assert_allclose(ours(images[:1]), peer(images[:1]), atol=1e-5)
    comparison = compare(steps(ours, images, masks), steps(peer, images, masks), rounds=rounds)
    comparison.report(f"{STEPS} training steps of unet, batch 8 at 128x128, against stock layers")


if __name__ == "__main__":
    main()
