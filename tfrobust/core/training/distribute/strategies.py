"""Chooses a distribution strategy."""

from __future__ import annotations

import functools
import json
import os
import sys
from collections.abc import Sequence

import tensorflow as tf

from tfrobust.faults import UsageError

STRATEGIES = ("auto", "one", "mirrored", "multi-worker", "tpu")

_TRAINING_JOBS = ("chief", "worker")


def create_strategy(name: str = "auto") -> tf.distribute.Strategy:
    """Returns the strategy called `name`. Call it before any other TensorFlow operation.

    `auto` is `multi-worker` if `TF_CONFIG` lists several workers, `mirrored` if there are several
    GPUs, and else `one`. It never looks for a TPU, since looking may contact a cloud service.
    """
    if name not in STRATEGIES:
        raise UsageError(f"There is no strategy {name!r}. Choose from {', '.join(STRATEGIES)}.")
    if name == "auto" and _workers_in_environment() > 1:
        name = "multi-worker"
    elif name == "auto":
        name = "mirrored" if len(tf.config.list_physical_devices("GPU")) > 1 else "one"
    if name == "multi-worker" and not _workers_in_environment():
        raise UsageError("multi-worker needs a cluster. Set TF_CONFIG, or pass --workers N.")
    return tf.distribute.get_strategy() if name == "one" else _shared_strategy(name)


@functools.cache
def _shared_strategy(name: str) -> tf.distribute.Strategy:
    """A process has one of each: the collectives of two strategies would be given the same keys."""
    if name == "tpu":
        return _tpu_strategy()
    gpus = tf.config.list_physical_devices("GPU")
    # NCCL exists on Linux alone, and needs a GPU of its own for each replica.
    has_nccl = gpus and sys.platform == "linux" and not os.environ.get("TFROBUST_SHARED_GPU")
    if name == "multi-worker":
        kinds = tf.distribute.experimental.CommunicationImplementation
        options = tf.distribute.experimental.CommunicationOptions(
            implementation=kinds.NCCL if has_nccl else kinds.RING
        )
        return tf.distribute.MultiWorkerMirroredStrategy(communication_options=options)
    devices = tf.config.list_logical_devices("GPU") or tf.config.list_logical_devices("CPU")
    reduction = None
    if gpus:
        is_nccl = has_nccl and len(devices) <= len(gpus)
        reduction = (
            tf.distribute.NcclAllReduce() if is_nccl else tf.distribute.ReductionToOneDevice()
        )
    return tf.distribute.MirroredStrategy([device.name for device in devices], reduction)


def worker_index(strategy: tf.distribute.Strategy) -> int:
    """Returns this process's place in the cluster. The chief's is 0."""
    if isinstance(strategy, tf.distribute.ParameterServerStrategy):
        _check_jobs("ps", ())
    if not isinstance(strategy, tf.distribute.MultiWorkerMirroredStrategy):
        return 0
    resolver = strategy.cluster_resolver
    _check_jobs(resolver.task_type, resolver.cluster_spec().jobs)
    has_chief = "chief" in resolver.cluster_spec().jobs
    return int(resolver.task_id or 0) + (has_chief and resolver.task_type != "chief")


def _workers_in_environment() -> int:
    try:
        config = json.loads(os.environ.get("TF_CONFIG") or "{}")
        cluster, job = config.get("cluster", {}), config.get("task", {}).get("type")
        workers = sum(len(cluster.get(each, ())) for each in _TRAINING_JOBS)
    except (ValueError, AttributeError, TypeError) as error:
        raise UsageError(f"TF_CONFIG cannot be read ({error}). Correct it, or unset it.") from error
    _check_jobs(job, [each for each in cluster if cluster[each]])
    return workers


def _check_jobs(own: str | None, jobs: Sequence[str]) -> None:
    """Refuses a task that would only train a second copy of the model, or wait for ever."""
    if own == "ps" or "ps" in jobs:
        raise UsageError(
            "The cluster has a ps task, and parameter servers are not supported: every worker "
            "holds the whole model. List only chief and worker tasks in TF_CONFIG."
        )
    if own and own not in _TRAINING_JOBS:
        raise UsageError(
            f"TF_CONFIG makes this process the task {own!r}, and only chief and worker tasks are "
            "supported. They validate the model themselves, so do not start this one."
        )


def _tpu_strategy() -> tf.distribute.Strategy:
    try:
        address = os.environ.get("TPU_NAME", "local")
        resolver = tf.distribute.cluster_resolver.TPUClusterResolver(address)
        tf.config.experimental_connect_to_cluster(resolver)
        tf.tpu.experimental.initialize_tpu_system(resolver)
    except (ValueError, RuntimeError, ImportError, tf.errors.OpError) as error:
        cause = str(error).splitlines()[0]
        raise UsageError(f"No TPU answered ({cause}). Set TPU_NAME, or drop --strategy.") from error
    return tf.distribute.TPUStrategy(resolver)
