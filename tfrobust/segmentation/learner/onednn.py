"""Measures whether TensorFlow convolves faster with its oneDNN kernels. Nothing here loads it.

The choice is read once, when TensorFlow loads, so each side is timed in a process of its own.
"""

from __future__ import annotations

import contextlib
import importlib.metadata
import os
import platform
import subprocess
import sys

from tfrobust.core.storage import write_bytes
from tfrobust.core.storage.mirror import mirror_path
from tfrobust.segmentation.learner.config import LearnerConfig

VARIABLE = "TF_ENABLE_ONEDNN_OPTS"

_WORTHWHILE_GAIN = 1.1
_LEAST_MINUTES = 1
_PROBE = """
import time, tensorflow as tf
shapes = [(8, 64, 16), (8, 16, 64)]
inputs = [(tf.ones([n, side, side, c]), tf.ones([3, 3, c, c])) for n, side, c in shapes]
@tf.function
def step(inputs):
    outputs = [tf.nn.conv2d(x, k, 1, "SAME") ** 2 for x, k in inputs]
    return tf.gradients(outputs, tf.nest.flatten(inputs))
def timed():
    start = time.perf_counter()
    step(inputs)[0].numpy()
    return time.perf_counter() - start
print(timed(), flush=True)
input()
print(min(timed() for _ in range(15)))
"""


def choose_onednn(config: LearnerConfig) -> None:
    """Sets the variable for this process and its children, unless the user has set it.

    A run of epochs in 2D keeps TensorFlow's default, so that it gives the same weights each time.
    """
    is_timed = (config.minutes or 0) >= _LEAST_MINUTES or config.dims == 3
    if config.onednn is not None:
        os.environ[VARIABLE] = str(int(config.onednn))
    elif VARIABLE not in os.environ and is_timed and not config.deterministic and _is_faster():
        os.environ[VARIABLE] = "1"


def _is_faster() -> bool:
    """Measures once for each machine and TensorFlow, and keeps the answer in the cache."""
    versions = (each.version for each in importlib.metadata.distributions(name="tensorflow"))
    machine = f"{platform.node()} {platform.machine()} {os.cpu_count()} {list(versions)}"
    path = mirror_path(machine, "onednn").with_name("gain")
    with contextlib.suppress(OSError, ValueError):
        return float(path.read_text()) > _WORTHWHILE_GAIN
    try:
        gain = _measured_gain()
    except (OSError, ValueError):  # Training will say what is wrong with TensorFlow.
        return False
    with contextlib.suppress(OSError):
        write_bytes(path, str(gain).encode())
    return gain > _WORTHWHILE_GAIN


def _measured_gain() -> float:
    with contextlib.ExitStack() as stack:
        probes = [
            stack.enter_context(
                subprocess.Popen(
                    [sys.executable, "-c", _PROBE],
                    env={**os.environ, VARIABLE: setting, "CUDA_VISIBLE_DEVICES": "-1"},
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.DEVNULL,
                )
            )
            for setting in "01"
        ]
        for probe in probes:  # Both load at once, and then each is timed alone.
            assert probe.stdout is not None
            probe.stdout.readline()
        without, with_it = (float(probe.communicate(b"\n")[0]) for probe in probes)
    return without / with_it
