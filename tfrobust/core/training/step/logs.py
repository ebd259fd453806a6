"""The logs that callbacks are given."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfrobust.core.training.distribute.replicas import Replicas
from tfrobust.faults import Accountant, Fault
from tfrobust.faults.record import Stage


def merge_logs(
    model: keras.Model,
    replicas: Replicas,
    logs: Sequence[Any],
    weights: tf.Tensor,
    *,
    across_workers: bool,
) -> Any:
    """Returns one step's logs from those of each replica. Traced."""
    if replicas.total == 1 or not isinstance(logs[0], dict):
        return logs[0]
    if across_workers or replicas.cluster.size == 1:
        results = model.get_metrics_result()
        if results.keys() == logs[0].keys():
            return results

    def mean(*values: tf.Tensor) -> tf.Tensor:
        shares = tf.unstack(tf.math.divide_no_nan(weights, tf.reduce_sum(weights)))
        pairs = zip(values, shares, strict=True)
        return tf.add_n([tf.math.multiply_no_nan(tf.cast(v, tf.float32), s) for v, s in pairs])

    return tf.nest.map_structure(mean, *logs)


def final_logs(model: keras.Model, last: dict[str, Any]) -> dict[str, Any]:
    """Returns the logs of an epoch: the metrics, unless a custom step logs something else."""
    results = model.get_metrics_result()
    return as_python(results if not last or results.keys() == as_python(last).keys() else last)


def warn_of_metrics(logs: dict[str, Any], accountant: Accountant, stage: Stage) -> None:
    """Records one warning in a run for each metric that is not finite while the loss is."""
    broken = [n for n, value in logs.items() if isinstance(value, float) and not np.isfinite(value)]
    for name in broken if "loss" not in broken else ():
        message = f"the metric {name} is not finite. No sample is left out for that"
        if all(fault.message != message for fault in accountant.faults):
            accountant.record(
                Fault(code="non_finite", severity="warning", stage=stage, message=message)
            )


def as_python(logs: dict[str, Any]) -> dict[str, Any]:
    """Returns logs with their scalars as floats and their nested dicts merged in, as Keras does."""
    result: dict[str, Any] = {}
    for name, value in sorted(logs.items()):
        if isinstance(value, dict):
            result.update(as_python(value))
        else:
            array = np.asarray(value)
            is_number = array.ndim == 0 and array.dtype != object
            result[name] = float(array) if is_number else array
    return result
