"""The devices that a run trains on, and the precision that suits them."""

from __future__ import annotations

import sys
from typing import Any

import tensorflow as tf

from tfrobust.core.supervisor.gpus import installed_gpus, visible_gpus
from tfrobust.faults import counted, say

# The compute capabilities from which a GPU has tensor cores for each type: Volta, and Ampere.
_FLOAT16_FROM, _BFLOAT16_FROM = (7, 0), (8, 0)
_SMALLEST_TPU_CORE = 8 * 2**30


def fastest_precision(strategy: tf.distribute.Strategy) -> str:
    """Returns `bfloat16` or `float16` where every GPU of `strategy` gains, and else `float32`."""
    oldest = min((gpu.get("compute_capability", (0, 0)) for gpu in _gpus(strategy)), default=(0, 0))
    if oldest >= _BFLOAT16_FROM:
        return "bfloat16"
    return "float16" if oldest >= _FLOAT16_FROM else "float32"


def accelerator_memory(strategy: tf.distribute.Strategy) -> int | None:
    """Returns the bytes of the smallest GPU or TPU core of `strategy`, or `None` on the CPU."""
    if isinstance(strategy, tf.distribute.TPUStrategy):
        return _SMALLEST_TPU_CORE
    if not _gpus(strategy):
        return None
    with tf.compat.v1.Session(graph=tf.Graph()) as session:  # Nothing else tells a device's size.
        found = session.list_devices()
    return min(each.memory_limit_bytes for each in found if each.device_type == "GPU")


def announce(strategy: tf.distribute.Strategy, dtype: str, workers: int) -> None:
    """Names the devices and the precision, and any GPU that goes unused by mistake."""
    names = [gpu.get("device_name", "unnamed") for gpu in _gpus(strategy)]
    devices = "the CPU"
    if isinstance(strategy, tf.distribute.TPUStrategy):
        devices = counted(strategy.num_replicas_in_sync, "TPU core")
    elif names:
        devices = f"{counted(len(names), 'GPU')} ({', '.join(dict.fromkeys(names))})"
    each = f" for each of {workers} workers" if workers > 1 else ""
    say(f"Device: {devices}{each}, in {'' if dtype == 'float32' else 'mixed '}{dtype}")
    if not tf.config.list_physical_devices("GPU") and visible_gpus() and installed_gpus():
        remedy = f'Run: pip install "tensorflow[and-cuda]=={tf.__version__}"'
        if sys.platform == "win32":
            remedy = "On Windows it needs WSL."
        say(f"warning: this machine has an NVIDIA GPU that TensorFlow cannot use. {remedy}")


def _gpus(strategy: tf.distribute.Strategy) -> list[dict[str, Any]]:
    """Returns the details of each GPU that this process trains on."""
    visible, count = tf.config.get_visible_devices("GPU"), 1
    if strategy.num_replicas_in_sync > 1 or isinstance(strategy, tf.distribute.OneDeviceStrategy):
        count = sum("GPU:" in name for name in strategy.extended.worker_devices)
    return [tf.config.experimental.get_device_details(gpu) for gpu in visible[:count]]
