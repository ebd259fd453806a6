"""One process of the job in `recovery.py`. It journals its steps, and is killed at some."""

import json
import os
import signal
import sys
import time
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

from benchmarks.recovery import BATCH_SIZE, EPOCHS, SAVE_EVERY, SIDE
from tfrobust import fit_robust

side, data, run = sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3])
kills = json.loads(sys.argv[4])
journal = run / "steps.jsonl"
steps_before = len(journal.read_text().splitlines()) if journal.exists() else 0
keras.utils.set_random_seed(0)
tf.config.experimental.enable_op_determinism()
last_batch = tf.Variable(np.zeros(0, np.float32), shape=[None])


def load(path, number, label, gain):
    image = tf.ensure_shape(tf.io.decode_png(tf.io.read_file(path), 1), (SIDE, SIDE, 1))
    return (tf.cast(image, tf.float32) * gain, tf.cast(number, tf.float32)), label


class Journalled(keras.Sequential):
    def train_step(self, data):
        (images, numbers), labels = data
        last_batch.assign(numbers)
        return super().train_step((images, labels))


class Journal(keras.callbacks.Callback):
    steps = steps_before

    def on_epoch_begin(self, epoch, logs=None):
        self.epoch = epoch

    def on_train_batch_end(self, batch, logs=None):
        entry = {"epoch": self.epoch, "batch": batch, "process": os.getpid(), "time": time.time()}
        with journal.open("a") as file:
            file.write(json.dumps({**entry, "samples": last_batch.numpy().tolist()}) + "\n")
        self.steps += 1
        if self.steps in kills:
            os.kill(os.getpid(), signal.SIGKILL)


columns = tuple(json.loads((data / "index.json").read_text()))
samples = tf.data.Dataset.from_tensor_slices(columns).shuffle(len(columns[0]), seed=0).map(load)
model = Journalled(
    [
        keras.Input((SIDE, SIDE, 1)),
        keras.layers.Conv2D(8, 3, use_bias=False),
        keras.layers.BatchNormalization(),
        keras.layers.ReLU(),
        keras.layers.Dropout(0.1),
        keras.layers.GlobalAveragePooling2D(),
        keras.layers.Dense(2),
    ]
)
model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
options = {"epochs": EPOCHS, "verbose": 0, "shuffle": False}
if side == "ours":
    saving = {"checkpoint_dir": run / "saves", "checkpoint_every": SAVE_EVERY}
    fit_robust(model, samples.batch(BATCH_SIZE), callbacks=[Journal()], **saving, **options)
else:
    backup = keras.callbacks.BackupAndRestore(run / "saves", save_freq=SAVE_EVERY)
    model.fit(samples.ignore_errors().batch(BATCH_SIZE), callbacks=[Journal(), backup], **options)
np.save(run / "weights.npy", np.concatenate([each.ravel() for each in model.get_weights()]))
