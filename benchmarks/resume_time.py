"""The time to resume a pipeline with `repeat()`, after 1,000 steps and after 100,000.

It runs from the call of `fit_robust` to the end of the first new step, with a new model and a new
pipeline. The pipeline shuffles 16,000 samples, maps each, and repeats in batches of 32.
"""

from __future__ import annotations

import argparse
import contextlib
import io
import tempfile
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

from benchmarks.fit_overhead import tiny_mlp
from benchmarks.timing import compare
from tfrobust import fit_robust

STEPS_IN_AN_EPOCH = 1000


class Resumed(Exception):
    """Ends a run before it saves again."""


class FirstStep(keras.callbacks.Callback):
    def on_train_batch_end(self, batch: int, logs: object = None) -> None:
        raise Resumed


def train(folder: Path, epochs: int, *callbacks: keras.callbacks.Callback) -> None:
    random = np.random.default_rng(0)
    rows = random.normal(size=(16_000, 32)).astype("float32"), random.integers(10, size=16_000)
    samples = tf.data.Dataset.from_tensor_slices(rows).shuffle(16_000).repeat()
    batches = samples.map(lambda x, y: (tf.debugging.check_numerics(x, ""), y)).batch(32)
    model = tiny_mlp()
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    with contextlib.redirect_stderr(io.StringIO()), contextlib.suppress(Resumed):
        fit_robust(
            model,
            batches.prefetch(2),
            epochs=epochs,
            steps_per_epoch=STEPS_IN_AN_EPOCH,
            checkpoint_dir=folder,
            callbacks=callbacks,
            verbose=0,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--epochs", type=int, default=100, help="of the long run")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        late, early = Path(folder, "late"), Path(folder, "early")
        train(late, given.epochs)
        train(early, 1)
        compare(
            lambda: train(late, given.epochs + 1, FirstStep()),
            lambda: train(early, 2, FirstStep()),
            rounds=given.rounds,
        ).report(f"A resume after {given.epochs * STEPS_IN_AN_EPOCH:,} steps", as_time=True)


if __name__ == "__main__":
    main()
