"""Two workers on loopback: epochs of `fit_robust` against a plain loop over `strategy.run`."""

from __future__ import annotations

import os
import sys

from benchmarks.timing import compare
from tfrobust.core.supervisor import supervise

STEPS, BATCH = 20, 16


def work() -> None:
    import keras
    import numpy as np
    import tensorflow as tf

    from tfrobust import create_model, fit_robust
    from tfrobust.core.training.distribute.strategies import create_strategy, worker_index

    strategy = create_strategy("multi-worker")
    images = np.random.default_rng(0).normal(size=(STEPS * BATCH, 64, 64, 3)).astype("float32")
    data = tf.data.Dataset.from_tensor_slices((images, (images[..., 0] > 0).astype("int32")))

    def built() -> keras.Model:
        with strategy.scope():
            model = create_model("unet", num_classes=2, filters=8, depth=3)
            model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
            model.optimizer.build(model.trainable_variables)
        return model

    ours, plain = built(), built()
    batches = strategy.experimental_distribute_dataset(data.batch(BATCH).prefetch(1))
    step = tf.function(lambda batch: strategy.run(plain.train_step, (batch,)))
    result = compare(
        lambda: fit_robust(ours, data.batch(BATCH).prefetch(1), verbose=0),
        lambda: [step(batch) for batch in batches],
        rounds=5,
    )
    if worker_index(strategy) == 0:
        result.report("Two workers", as_time=True)


if __name__ == "__main__":
    if "TF_CONFIG" in os.environ:
        work()
    else:
        command = [sys.executable, "-m", "benchmarks.two_workers"]
        sys.exit(supervise(command, workers=2, max_restarts=0))
