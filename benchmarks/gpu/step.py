"""One measurement: `step MODEL fit|fit_robust full|small` prints a step's time and peak memory."""

from __future__ import annotations

import itertools
import json
import resource
import statistics
import sys
import time

import keras
import numpy as np
import tensorflow as tf

from tfrobust import create_model, fit_robust

EPOCHS = 6


def mlp(inputs: int, width: int, depth: int) -> keras.Model:
    hidden = [keras.layers.Dense(width, activation="relu") for _ in range(depth)]
    return keras.Sequential([keras.Input((inputs,)), *hidden, keras.layers.Dense(10)])


def work(name: str, is_full: bool) -> tuple[keras.Model, tuple[int, ...], tuple[int, ...], int]:
    """Returns a model, the shapes of a batch's inputs and labels, and the steps of an epoch."""
    steps = 200 if is_full else 5
    if name == "unet":
        shape = (8, 128, 128) if is_full else (2, 32, 32)
        return create_model("unet", num_classes=10), (*shape, 3), shape, steps
    if name == "resnet50":
        batch, side = (64, 224) if is_full else (2, 32)
        model = keras.applications.ResNet50(
            weights=None, input_shape=(side, side, 3), classes=10, classifier_activation=None
        )
        return model, (batch, side, side, 3), (batch,), steps // 5 + 1
    if name == "wide_mlp":
        width = 4096 if is_full else 512
        return mlp(width, width, 8), (256, width), (256,), steps
    return mlp(32, 64, 1), (32, 32), (32,), 3200


def measure(name: str, loop: str, size: str) -> dict[str, float]:
    model, inputs, labels, steps = work(name, size == "full")
    model.compile(
        keras.optimizers.Adam(1e-4),
        keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        jit_compile=size == "full" or name != "tiny_mlp",
        steps_per_execution=32 if name == "tiny_mlp" else 1,
    )
    random = np.random.default_rng(0)
    batch = random.normal(size=inputs).astype("float32"), random.integers(10, size=labels)
    batches = tf.data.Dataset.from_tensors(batch).repeat(steps).prefetch(2)
    # Only whole epochs are timed, since a callback on each step would make the host wait for it.
    ends: list[float] = []
    clock = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: ends.append(time.perf_counter()))
    fit = fit_robust if loop == "fit_robust" else keras.Model.fit
    history = fit(model, batches, epochs=EPOCHS, shuffle=False, verbose=0, callbacks=[clock])
    assert not getattr(history, "faults", None), history.faults
    seconds = statistics.median(after - before for before, after in itertools.pairwise(ends))
    return {"seconds": seconds / steps, "peak_bytes": peak_bytes()}


def peak_bytes() -> int:
    """Returns the most that the GPU has held, or else this process."""
    if tf.config.list_logical_devices("GPU"):
        return tf.config.experimental.get_memory_info("GPU:0")["peak"]
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def device() -> dict[str, object]:
    gpus = tf.config.list_physical_devices("GPU")
    name = tf.config.experimental.get_device_details(gpus[0])["device_name"] if gpus else "the CPU"
    return {"is_gpu": bool(gpus), "name": f"{name}, TensorFlow {tf.__version__}"}


if __name__ == "__main__":
    print(json.dumps(device() if sys.argv[1] == "device" else measure(*sys.argv[1:])))
