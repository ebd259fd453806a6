"""Tiny models and data, made alike on every call."""

import keras
import numpy as np
import tensorflow as tf

from tfrobust import FaultPolicy

CLASSES = 3
WHOLE_STEPS = FaultPolicy(isolate=False, spike_factor=None)


def arrays(count=24, seed=0):
    random = np.random.default_rng(seed)
    images = random.normal(size=(count, 4, 4, 2)).astype("float32")
    return images, random.integers(CLASSES, size=count).astype("int32")


def batches(count=24, size=4, seed=0):
    images, labels = arrays(count, seed)
    return [(images[i : i + size], labels[i : i + size]) for i in range(0, count, size)]


def dataset_of(batch_list):
    """A data set that gives exactly these batches."""
    images, labels = (np.concatenate(parts) for parts in zip(*batch_list, strict=True))
    return tf.data.Dataset.from_tensor_slices((images, labels)).batch(len(batch_list[0][1]))


def spoil(batch, kind):
    images, labels = batch[0].copy(), batch[1].copy()
    if kind == "label":
        labels[1] = 99
    else:
        images[1, 2, 2, 0] = {"nan": np.nan, "inf": np.inf}[kind]
    return images, labels


def layers(noisy=True):
    noise = [keras.layers.BatchNormalization(), keras.layers.Dropout(0.3)] if noisy else []
    return [
        keras.layers.Conv2D(4, 3, activation="relu"),
        *noise,
        keras.layers.Flatten(),
        keras.layers.Dense(CLASSES, dtype="float32"),
    ]


def compiled(model, **options):
    defaults = {
        "optimizer": keras.optimizers.Adam(0.01),
        "loss": keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        "metrics": ["accuracy"],
        "jit_compile": False,
    }
    model.compile(**{**defaults, **options})
    return model


def make_model(noisy=True, **options):
    """A model with BatchNorm and dropout, which is built by its first batch."""
    keras.utils.set_random_seed(1)
    return compiled(keras.Sequential(layers(noisy)), **options)


def built_model(noisy=True, **options):
    keras.utils.set_random_seed(1)
    return compiled(keras.Sequential([keras.Input((4, 4, 2)), *layers(noisy)]), **options)


def state_of(model):
    optimizers = [v for v in vars(model).values() if isinstance(v, keras.optimizers.Optimizer)]
    slots = [variable for optimizer in optimizers for variable in optimizer.variables]
    return [np.array(each) for each in [*model.variables, *slots, *model.metrics_variables]]


def assert_same_state(model, reference, tolerance=1e-6):
    ours, theirs = state_of(model), state_of(reference)
    assert len(ours) == len(theirs)
    for value, expected in zip(ours, theirs, strict=True):
        assert np.isfinite(value).all()
        np.testing.assert_allclose(value, expected, atol=tolerance, rtol=tolerance)


def assert_same_history(history, reference, tolerance=1e-6):
    assert history.epoch == reference.epoch
    assert history.history.keys() == reference.history.keys()
    for name, values in reference.history.items():
        np.testing.assert_allclose(history.history[name], values, atol=tolerance, rtol=tolerance)


def rows(count, seed=0):
    x = np.random.default_rng(seed).normal(size=(count, 4)).astype("float32")
    return x, (x[:, 0] > 0).astype("int32")


def dense(kind=keras.Sequential, **options):
    """A small classifier of `rows`, with BatchNorm."""
    keras.utils.set_random_seed(1)
    layers = keras.layers.Dense(6, use_bias=False), keras.layers.BatchNormalization()
    return compiled(kind([keras.Input((4,)), *layers, keras.layers.Dense(2)]), **options)


def errors(history):
    return [(fault.code, fault.item) for fault in history.faults if fault.severity == "error"]
