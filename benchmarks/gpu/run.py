"""One measurement, in seconds a crop: `run train RUN DATA CONFIG`, or then `run step RUN`."""

from __future__ import annotations

import json
import shutil
import subprocess
import sys
import time
from pathlib import Path

import keras
import tensorflow as tf

from tfrobust import Learner, LearnerConfig, load_model
from tfrobust.models import MeanIoU
from tfrobust.segmentation.learner import assembly, devices, optimizers
from tfrobust.segmentation.networks.precision import call_in_mixed_precision

STEP_SECONDS = 10


def train(run: str, data: str, config: str) -> float:
    """Runs the command, and times the last half of its steps, with their validations."""
    shutil.rmtree(run, ignore_errors=True)
    options = ["--out", run, "--config", config, "--strategy", "one"]
    subprocess.run([sys.executable, "-m", "tfrobust", "train", data, *options], check=True)
    [events] = Path(run, "tensorboard").iterdir()
    points = [
        (event.step, event.wall_time)
        for event in tf.compat.v1.train.summary_iterator(str(events))
        if any(value.tag == "step/loss" for value in event.summary.value)
    ]
    (first, start), (last, end) = next(p for p in points if p[0] >= points[-1][0] / 2), points[-1]
    return (end - start) / (last - first) / LearnerConfig.from_toml(f"{run}/config.toml").batch_size


def step(run: str) -> float:
    """Times that run's step, unguarded, on one batch that stays on the device."""
    config = LearnerConfig.from_toml(f"{run}/config.toml")
    model, data = load_model(run), Learner(config)._data
    source = assembly.build_source(config, data, model)
    samples = [source.sample(draw).value for draw in source.draws(0)[: config.batch_size]]
    batch = tuple(tf.identity(tf.stack(column)) for column in zip(*samples, strict=True))
    optimizer = optimizers.build_optimizer(config, 1e-4, None)
    dtype = devices.fastest_precision(tf.distribute.get_strategy())
    if dtype != "float32":
        call_in_mixed_precision(model, dtype)
    if dtype == "float16":
        optimizer = keras.optimizers.LossScaleOptimizer(optimizer)
    metric = MeanIoU(model.output.shape[-1], ignore_index=data.ignore_index)
    model.compile(optimizer, assembly.build_loss(config, data), metrics=[metric])
    optimizer.build(model.trainable_variables)
    train_step = tf.function(model.train_step, jit_compile=model.jit_compile)
    for _ in range(3):
        float(train_step(batch)["loss"])
    steps, start = 0, time.perf_counter()
    while time.perf_counter() - start < STEP_SECONDS:
        float([train_step(batch) for _ in range(20)][-1]["loss"])
        steps += 20
    return (time.perf_counter() - start) / steps / config.batch_size


if __name__ == "__main__":
    print(json.dumps({"seconds": {"train": train, "step": step}[sys.argv[1]](*sys.argv[2:])}))
