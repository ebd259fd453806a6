"""What the guards cost: a `fit_robust` step against a `Model.fit` step.

The machine's speed drifts by more than the guards cost. So both train at once, on two threads
that take turns of a few steps each, and only one of them runs at any time.
"""

from __future__ import annotations

import argparse
import concurrent.futures
import threading
import time
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from benchmarks.timing import Comparison
from tfrobust import create_model, fit_robust

WARM_UP = 2


class Turns(keras.callbacks.Callback):
    """Hands over to the other side after every `steps` steps, and times its own turns."""

    def __init__(self, own: threading.Semaphore, other: threading.Semaphore, steps: int) -> None:
        super().__init__()
        self.seconds: list[float] = []
        self._own, self._other, self._steps = own, other, steps

    def __enter__(self) -> None:
        self._own.acquire()
        self._start = time.perf_counter()

    def __exit__(self, *_: object) -> None:
        self._other.release(10**6)

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        float(logs["loss"])  # Waits for the step, wherever it runs.
        if (batch + 1) % self._steps == 0:
            self.seconds.append((time.perf_counter() - self._start) / self._steps)
            self._other.release()
            self.__enter__()


def measure(
    work: str,
    make_model: Callable[[], keras.Model],
    dataset: tf.data.Dataset,
    *,
    steps: int,
    rounds: int,
) -> None:
    first, second = threading.Semaphore(1), threading.Semaphore(0)
    batches = dataset.repeat().take(steps * (rounds + WARM_UP))

    def train(fit: Callable[..., object], turns: Turns) -> list[float]:
        with turns:
            model = make_model()
            model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
            fit(model, batches, shuffle=False, verbose=0, callbacks=[turns])
        return turns.seconds[WARM_UP:]

    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        peer = thread.submit(train, keras.Model.fit, Turns(second, first, steps))
        ours = train(fit_robust, Turns(first, second, steps))
    Comparison(ours, peer.result()).report(work, as_time=True)


def tiny_mlp() -> keras.Model:
    layers = [keras.layers.Dense(64, activation="relu"), keras.layers.Dense(10)]
    return keras.Sequential([keras.Input((32,)), *layers])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=41)
    rounds = parser.parse_args().rounds
    random = np.random.default_rng(0)
    images = random.normal(size=(8, 128, 128, 3)).astype("float32")
    batch = tf.data.Dataset.from_tensors((images, random.integers(2, size=(8, 128, 128))))
    measure(
        "A step on unet", lambda: create_model("unet", num_classes=2), batch, steps=1, rounds=rounds
    )

    rows = random.normal(size=(16_000, 32)).astype("float32"), random.integers(10, size=16_000)
    samples = tf.data.Dataset.from_tensor_slices(rows)
    checked = samples.map(lambda x, y: (tf.debugging.check_numerics(x, ""), y))
    texts = tf.data.Dataset.from_tensor_slices((rows[0].astype(str), rows[1]))
    pipelines = {
        "A step on a tiny MLP": samples,
        "The same, with a map to guard": checked,
        "The same, with 32 strings to parse": texts.map(lambda x, y: (tf.strings.to_number(x), y)),
    }
    for work, each in pipelines.items():
        measure(work, tiny_mlp, each.batch(32).prefetch(2), steps=50, rounds=rounds)


if __name__ == "__main__":
    main()
