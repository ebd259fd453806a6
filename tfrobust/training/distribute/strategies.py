"""Chooses a distribution strategy."""

from __future__ import annotations

import json
import os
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
    if name == "multi-worker":
        if not _workers_in_environment():
            raise UsageError("multi-worker needs a cluster. Set TF_CONFIG, or pass --workers N.")
        return tf.distribute.MultiWorkerMirroredStrategy()
    if name == "mirrored":
        devices = tf.config.list_logical_devices("GPU") or tf.config.list_logical_devices("CPU")
        return tf.distribute.MirroredStrategy([device.name for device in devices])
    return _tpu_strategy() if name == "tpu" else tf.distribute.get_strategy()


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
