"""`fit_robust` against `Model.fit`: under XLA, with many variables, and on a second call."""

from __future__ import annotations

import argparse
import functools
from typing import Any

import keras
import numpy as np

from benchmarks.step_speed import measure, mlp
from benchmarks.timing import compare
from tfrobust import create_model, fit_robust

LOSS = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
FITS = (fit_robust, keras.Model.fit)


def unet() -> keras.Model:
    model = create_model("unet", num_classes=2, filters=8, depth=3)
    model.compile("adam", LOSS, jit_compile=True)
    return model


def transformer() -> keras.Model:
    layers, tokens = keras.layers, keras.Input((32,), dtype="int32")
    features = layers.Embedding(2000, 128)(tokens)
    for _ in range(2):
        attended = layers.MultiHeadAttention(4, 32)(features, features)
        features = layers.LayerNormalization()(features + attended)
        hidden = layers.Dense(128)(layers.Dense(512, activation="gelu")(features))
        features = layers.LayerNormalization()(features + hidden)
    model = keras.Model(tokens, layers.Dense(10)(layers.GlobalAveragePooling1D()(features)))
    model.compile("adamw", LOSS, jit_compile=True)
    return model


def many_variables() -> keras.Model:
    """Each of its layers has a kernel, a bias and four variables of normalisation."""
    features = inputs = keras.Input((32,))
    for _ in range(167):
        features = features + keras.layers.BatchNormalization()(keras.layers.Dense(32)(features))
    model = keras.Model(inputs, keras.layers.Dense(10)(features))
    model.compile("adam", LOSS, jit_compile=False)
    return model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=31)
    parser.add_argument("--only", choices=("xla", "variables", "second"))
    arguments, random = parser.parse_args(), np.random.default_rng(0)
    rounds, only = arguments.rounds, arguments.only
    # Many short turns, so that both sides meet the same changes in the machine's speed.
    x, y = random.normal(size=(480, 32)).astype("float32"), random.integers(10, size=480)
    images = random.normal(size=(120, 64, 64, 3)).astype("float32")
    rows: list[Any] = [
        ("A wide MLP under XLA", lambda: mlp(*[1024] * 8, jit_compile=True), x, y, 32),
        ("A U-Net under XLA", unet, images, (images[..., 0] > 0).astype("int32"), 8),
        ("A transformer under XLA", transformer, random.integers(2000, size=(480, 32)), y, 16),
    ]
    for work, make, *data, size in rows if only in (None, "xla") else ():
        measure(work, *(functools.partial(f, make(), *data, batch_size=size) for f in FITS), rounds)
    if only in (None, "variables"):
        models = [many_variables() for _ in FITS]
        sides = [functools.partial(fit, model) for fit, model in zip(FITS, models, strict=True)]
        firsts = (functools.partial(side, x[:32], y[:32], verbose=0) for side in sides)
        compare(*firsts, rounds=1, warm_up=0).report("1,000 variables, first step", as_time=True)
        measure("1,000 variables, a step", *(functools.partial(s, x, y) for s in sides), rounds)
    if only in (None, "second"):
        data = np.tile(x, (13, 1)), np.tile(y, 13)
        options = {"validation_data": (x, y), "verbose": 0}
        calls = (functools.partial(fit, mlp(256, 256), *data, **options) for fit in FITS)
        compare(*calls, rounds=rounds).report("A second call on one model", as_time=True)


if __name__ == "__main__":
    main()
