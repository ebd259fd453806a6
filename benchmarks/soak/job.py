"""The job of the soak, and its data. It prints a line after each step."""

from __future__ import annotations

import dataclasses
import json
import os
import sys
import time
from pathlib import Path

import numpy as np
from PIL import Image


@dataclasses.dataclass(frozen=True)
class Job:
    """A job's size. `pause` slows its steps, which lets a disturbance fall between two."""

    seed: int
    samples: int
    side: int
    filters: int
    batch_size: int
    epochs: int
    checkpoint_every: int
    pause: float = 0.0

    @property
    def bad(self) -> dict[int, str]:
        """The code of the fault that each bad sample has."""
        count = max(3, self.samples // 50)
        numbers = np.random.default_rng(self.seed).choice(self.samples, count, replace=False)
        codes = "input_error", "non_finite", "spike"
        return {int(number): codes[place % 3] for place, number in enumerate(numbers)}

    @property
    def steps_per_epoch(self) -> int:
        """A file that cannot be read takes no place in a batch."""
        unread = list(self.bad.values()).count("input_error")
        return -(-(self.samples - unread) // self.batch_size)

    def write_data(self, data: Path) -> None:
        data.mkdir()
        random, bad = np.random.default_rng(self.seed), self.bad
        for number in range(self.samples):
            path = data / f"{number}.png"
            pixels = random.integers(128 << number % 2, size=(self.side,) * 2, dtype="u1")
            Image.fromarray(pixels).save(path)
            if bad.get(number) == "input_error":
                path.write_bytes(path.read_bytes()[:50])

    def train(self, data: Path, run: Path) -> None:
        import keras
        import tensorflow as tf

        from tfrobust import fit_robust

        keras.utils.set_random_seed(self.seed)
        tf.config.experimental.enable_op_determinism()
        numbers, bad = range(self.samples), self.bad
        paths = [str(data / f"{number}.png") for number in numbers]
        gains = [{"non_finite": np.nan, "spike": 1e4}.get(bad.get(n), 1 / 255) for n in numbers]
        shape = self.side, self.side, 1

        def load(path: tf.Tensor, gain: tf.Tensor, label: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            image = tf.ensure_shape(tf.io.decode_png(tf.io.read_file(path), 1), shape)
            return tf.cast(image, tf.float32) * gain, label

        epochs, steps_per_epoch = [], self.steps_per_epoch

        def report(batch: int, logs: object) -> None:
            step = epochs[-1] * steps_per_epoch + batch
            os.write(1, f"step {step} {os.getpid()} {time.time()}\n".encode())
            time.sleep(self.pause)

        steps = keras.callbacks.LambdaCallback(
            on_epoch_begin=lambda epoch, logs: epochs.append(epoch), on_train_batch_end=report
        )
        samples = tf.data.Dataset.from_tensor_slices((paths, gains, [n % 2 for n in numbers]))
        layers = keras.layers
        block = layers.Conv2D(self.filters, 3), layers.BatchNormalization(), layers.ReLU()
        head = layers.Dropout(0.1), layers.GlobalAveragePooling2D(), layers.Dense(2)
        model = keras.Sequential([keras.Input(shape), *block, *head])
        model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
        fit_robust(
            model,
            samples.shuffle(self.samples).map(load).batch(self.batch_size).prefetch(2),
            epochs=self.epochs,
            verbose=0,
            callbacks=[steps],
            checkpoint_dir=run / "checkpoints",
            checkpoint_every=self.checkpoint_every,
            fault_log=run / "faults.jsonl",
        )
        np.save(run / "weights.npy", np.concatenate([each.ravel() for each in model.get_weights()]))


if __name__ == "__main__":
    Job(**json.loads(sys.argv[1])).train(Path(sys.argv[2]), Path(sys.argv[3]))
