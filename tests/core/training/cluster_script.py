"""Run by `test_cluster.py` on each of two workers. Worker 1 meets every fault."""

import json
import os
import signal
import sys
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

from tests.core.guards.files import decode
from tests.core.training import builders
from tfrobust import evaluate_robust, fit_robust
from tfrobust.core.training import create_strategy, worker_index

folder = Path(sys.argv[1])
strategy = create_strategy("auto")
worker = worker_index(strategy)
results = {}


def train(name, dataset, noisy=False, **options):
    with strategy.scope():
        model = builders.make_model(noisy)
    history = fit_robust(model, dataset, fault_log=folder / f"{name}.jsonl", verbose=0, **options)
    results[name] = {
        "weights": [weight.tolist() for weight in model.get_weights()],
        "history": history.history,
        "counts": [vars(counts) for counts in history.counts],
    }
    return model


def stop_once(batch, logs):
    for step, number in ((2, signal.SIGKILL), (4, signal.SIGSTOP)):
        if worker == 1 and batch == step and not (marker := folder / number.name).exists():
            marker.touch()
            os.kill(os.getpid(), number)


def slices(count):
    return tf.data.Dataset.from_tensor_slices(builders.arrays(count))


shuffled = slices(21).shuffle(21, seed=1).batch(4)
stopper = keras.callbacks.LambdaCallback(on_train_batch_begin=stop_once)
saving = {"checkpoint_dir": folder / "checkpoints", "checkpoint_every": 1}
train("killed", shuffled, noisy=True, epochs=2, callbacks=[stopper], **saving)
writers = [
    keras.callbacks.CSVLogger(folder / name, append=True) for name in ("all.csv", f"{worker}.csv")
]
best = keras.callbacks.ModelCheckpoint(str(folder / "best.keras"))
train("undisturbed", shuffled, noisy=True, epochs=2, callbacks=[*writers, best])

model = train("shared", slices(21).batch(4), validation_data=slices(7).batch(4))
counted = evaluate_robust(
    model, slices(7).batch(4), compute_metrics=lambda each: {"seen": len(list(each))}, verbose=0
)
results["evaluation"] = {**counted.metrics, "samples": counted.samples}


def load(path):
    is_lost = worker == 1 and tf.strings.regex_full_match(path, r".*05\.png")
    image = tf.cast(decode(tf.where(is_lost, path + ".lost.png", path)), tf.float32)
    return tf.ensure_shape(image, (4, 4, 1)), 1


files = sorted(map(str, folder.glob("??.png")))
train("bad file", tf.data.Dataset.from_tensor_slices(files).map(load).batch(4))

images, labels = builders.arrays(24)
images[3], labels[[8, 17]] = np.nan, 99
poisoned = tf.data.Dataset.from_tensor_slices((images, labels)).shuffle(24, seed=1).batch(6)
train("poisoned", poisoned, epochs=3)

own = builders.batches(16 if worker else 28, seed=worker)
if worker == 1:
    own[0], own[2] = builders.spoil(own[0], "label"), builders.spoil(own[2], "nan")
train("own data", builders.dataset_of(own), noisy=True, validation_data=builders.dataset_of(own))

assert np.isfinite(results["own data"]["history"]["val_loss"]).all()
(folder / f"worker-{worker}.json").write_text(json.dumps(results))
