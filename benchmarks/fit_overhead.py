"""What the guards cost: a `fit_robust` step against a `Model.fit` step."""

import statistics
import time

import keras
import numpy as np
import tensorflow as tf

from benchmarks.timing import Comparison
from tfrobust import create_model, fit_robust

ROUNDS = 5


class Stopwatch(keras.callbacks.Callback):
    """Times the steps of a call from the end of the second, after tracing, to that of the last."""

    def __init__(self):
        super().__init__()
        self.ends = []

    def on_train_batch_end(self, batch, logs=None):
        self.ends.append(time.perf_counter())

    def seconds_per_step(self):
        return statistics.mean(np.diff(self.ends[1:]))


def measure(work, make_model, dataset):
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    result = Comparison([], [])
    sides = []
    for fit, seconds in ((fit_robust, result.ours), (keras.Model.fit, result.peer)):
        model = make_model()
        model.compile("adam", loss)
        sides.append((fit, model, seconds))
    for number in range(ROUNDS):
        for fit, model, seconds in sides if number % 2 else reversed(sides):
            stopwatch = Stopwatch()
            fit(model, dataset, shuffle=False, verbose=0, callbacks=[stopwatch])
            seconds.append(stopwatch.seconds_per_step())
    result.report(work, as_time=True)


def tiny_mlp():
    layers = [keras.layers.Dense(64, activation="relu"), keras.layers.Dense(10)]
    return keras.Sequential([keras.Input((32,)), *layers])


def main():
    random = np.random.default_rng(0)
    images = random.normal(size=(8, 128, 128, 3)).astype("float32")
    masks = random.integers(2, size=(8, 128, 128))
    batches = tf.data.Dataset.from_tensors((images, masks)).repeat(16)
    measure("A step on unet", lambda: create_model("unet", num_classes=2), batches)

    rows = random.normal(size=(16_000, 32)).astype("float32"), random.integers(10, size=16_000)
    samples = tf.data.Dataset.from_tensor_slices(rows)
    measure("A step on a tiny MLP", tiny_mlp, samples.batch(32).prefetch(2))
    checked = samples.take(4_000).map(lambda x, y: (tf.debugging.check_numerics(x, ""), y))
    measure("The same, with a guard on each sample", tiny_mlp, checked.batch(32).prefetch(2))


if __name__ == "__main__":
    main()
