"""Run by `test_kills.py`. Its arguments name the disturbances that it meets."""

import os
import signal
import sys
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

from tests.core.training import builders
from tfrobust import fit_robust

folder, checkpoints = Path(sys.argv[1]), sys.argv[2]
keras.utils.set_random_seed(1)
images, labels = builders.arrays(12)


def once(name):
    marker = folder / name
    return name in sys.argv and not marker.exists() and not marker.touch()


def load(path):
    number = int(Path(path.decode()).stem)
    if number == 7:
        if "crash" in sys.argv:
            os.kill(os.getpid(), signal.SIGSEGV)
        raise OSError("left out")
    return images[number], labels[number]


def disturb(batch, logs):
    if batch == 1 and once("term"):
        os.kill(os.getpid(), signal.SIGTERM)
    if batch == 2 and once("kill during a save"):
        os.fsync = lambda descriptor: os.kill(os.getpid(), signal.SIGKILL)


files = tf.data.Dataset.from_tensor_slices([str(folder / f"{n:02}.png") for n in range(12)])
dataset = files.shuffle(12, seed=1).map(
    lambda p: tf.numpy_function(load, [p], (tf.float32, tf.int32))
)
model = builders.make_model()
fit_robust(
    model,
    dataset.batch(3),
    epochs=2,
    callbacks=[keras.callbacks.LambdaCallback(on_train_batch_begin=disturb)],
    checkpoint_dir=checkpoints,
    checkpoint_every=1,
    fault_log=folder / "faults.jsonl",
    verbose=0,
)
np.savez(folder / "state.npz", *builders.state_of(model))
