"""Seeded runs on sound data of many kinds end as they do under `Model.fit`.

`TFROBUST_SEEDS=100:600 pytest tests/core/training/test_healthy_runs.py` makes other runs.
"""

import os

import keras
import numpy as np
import pytest
import tensorflow as tf

from tests.core.training.builders import errors
from tfrobust import fit_robust

SEEDS = range(*map(int, os.environ.get("TFROBUST_SEEDS", "0:10").split(":")))
ROWS = 384


def some(random, share):
    """Marks a share of the rows, and three at least."""
    return random.permutation(ROWS) < max(3, share * ROWS)


def heavy_tailed(random, signal):
    return np.exp(signal + random.choice([1, 2, 3]) * random.normal(size=ROWS))


def zero_inflated(random, signal):
    return some(random, random.choice([0.02, 0.2])) * heavy_tailed(random, signal) * 100


def rare(random, signal):
    return (signal >= np.sort(signal)[-random.choice([3, 20])]) * 10.0 ** random.integers(7)


def missing(random, signal):
    return np.where(some(random, random.choice([0.05, 0.6])), np.nan, np.exp(signal))


def drifting(random, signal):
    stages = random.choice([2, 4, ROWS])
    level = np.arange(ROWS) * stages // ROWS / (stages - 1)
    return np.exp(signal / 4) * 10.0 ** (random.integers(1, 6) * level)


def recall(true, predicted):
    is_large = tf.cast(true > 1, tf.float32)
    return tf.reduce_sum(is_large * tf.cast(predicted > 1, tf.float32)) / tf.reduce_sum(is_large)


def percentage_loss(true, predicted):
    return tf.abs(predicted / true - 1)


def ignoring_nan(loss):
    def masked(true, predicted):
        is_known = ~tf.math.is_nan(true)
        losses = keras.losses.get(loss)(tf.where(is_known, true, 1.0), predicted)
        return tf.where(is_known[:, 0], losses, 0.0)

    return masked


TARGETS = [heavy_tailed, zero_inflated, rare, missing, drifting]
LOSSES = ["mse", "mse", "mae", "huber", "log_cosh", "poisson", "mean_squared_logarithmic_error"]
METRICS = [[], ["mae"], [recall], [percentage_loss, "root_mean_squared_error"]]


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.sampled(3)
def test_a_healthy_run_ends_as_under_keras(seed):
    random, kind = np.random.default_rng(seed), TARGETS[seed % len(TARGETS)]

    def pick(choices):
        return choices[random.integers(len(choices))]

    x = random.normal(size=(ROWS, 4)).astype("float32")
    y = kind(random, x[:, 0]).astype("float32")[:, None]
    loss, metrics, depth = pick(LOSSES), pick(METRICS), pick([0, 1, 2])
    optimizer, activation = pick(["adam", "rmsprop", "sgd"]), pick([None, "softplus"])
    options = {"batch_size": pick([1, 4, 16, 32, 100]), "epochs": pick([1, 3]), "verbose": 0}
    options["shuffle"] = kind is not drifting and pick([False, True])
    execution, has_two_heads = pick([1, 1, 5]), pick([False, False, True])
    options["sample_weight"] = pick([None, None, heavy_tailed(random, 0).astype("float32")])
    loss, targets = ignoring_nan(loss) if kind is missing else loss, y
    if has_two_heads:
        targets, loss, metrics = {"a": x[:, 1:2], "b": y}, {"a": "mse", "b": loss}, {"b": metrics}
        options["sample_weight"] = None

    def make():
        keras.utils.set_random_seed(seed)
        hidden = [keras.layers.Dense(8, "relu"), keras.layers.BatchNormalization()][:depth]
        inputs = features = keras.Input((4,))
        for layer in hidden:
            features = layer(features)
        outputs = keras.layers.Dense(1, activation, name="b")(features)
        if has_two_heads:
            outputs = {"a": keras.layers.Dense(1, name="a")(features), "b": outputs}
        model = keras.Model(inputs, outputs)
        model.compile(optimizer, loss, metrics=metrics, steps_per_execution=execution)
        return model

    expected = make()
    if not np.isfinite(expected.fit(x, targets, **options).history["loss"][-1]):
        pytest.skip("Model.fit does not end with a finite loss")
    model = make()
    history = fit_robust(model, x, targets, **options)

    # A huge target that no other comes near cannot be told from an absurd one.
    second, first = np.sort(np.nan_to_num(y[:, 0]))[-2:]
    lone = [("spike", np.nanargmax(y))] if first > 100 * second else []
    assert errors(history) in ([], lone)
    dropped = sum(counts.dropped_samples for counts in history.counts)
    if not dropped:
        for ours, theirs in zip(model.get_weights(), expected.get_weights(), strict=True):
            np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-5)
    elif not errors(history):
        assert dropped == 1 and any("No longer left out" in f.message for f in history.faults)
        ours, theirs = (
            each.evaluate(x, targets, verbose=0, return_dict=True) for each in (model, expected)
        )
        assert not ours["loss"] > 1.1 * theirs["loss"]
