"""What the rules know of the devices: their kind, their memory and their measured speed."""

from __future__ import annotations

import dataclasses
import time

import psutil
import tensorflow as tf

from tfrobust.segmentation.learner import devices

_PROBE_SECONDS = 0.4
_CHANNELS = 128


@dataclasses.dataclass(frozen=True, kw_only=True)
class Machine:
    """The devices of a run, over all its workers.

    Attributes:
        is_accelerated: Whether they are GPUs or TPU cores.
        replicas: How many share each batch.
        memory: The bytes of each.
        speed: The operations that each makes in a second of convolution, if that was measured.
        bfloat16_gain: How many times as fast a CPU is in bfloat16, if that was measured.
    """

    is_accelerated: bool
    replicas: int
    memory: int
    speed: float | None
    bfloat16_gain: float = 1.0


def measure_machine(strategy: tf.distribute.Strategy, *, is_timed: bool) -> Machine:
    """Returns the facts of `strategy`'s devices. Unless `is_timed`, no clock is read."""
    memory, speed, gain = devices.accelerator_memory(strategy), None, 1.0
    if is_timed:
        speed = _speed(tf.float32, batch=4 if memory is None else 256)
        gain = _speed(tf.bfloat16, batch=4) / speed if memory is None else gain
    return Machine(
        is_accelerated=memory is not None,
        replicas=strategy.num_replicas_in_sync,
        memory=memory or psutil.virtual_memory().total,
        speed=speed,
        bfloat16_gain=gain,
    )


def _speed(dtype: tf.DType, *, batch: int) -> float:
    """Times a convolution on the default device. The best round counts, as it varies least."""
    images = tf.ones([batch, 32, 32, _CHANNELS], dtype)
    kernel = tf.ones([3, 3, _CHANNELS, _CHANNELS], dtype)

    def one_round() -> float:
        start = time.perf_counter()
        float(tf.nn.conv2d(images, kernel, 1, "SAME")[0, 0, 0, 0])  # Waits for the device.
        return time.perf_counter() - start

    rounds = [one_round(), one_round()]  # The first also picks a kernel.
    while sum(rounds[1:]) < _PROBE_SECONDS:
        rounds.append(one_round())
    return 2 * images.shape.num_elements() * 9 * _CHANNELS / min(rounds)
