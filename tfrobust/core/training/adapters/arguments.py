"""Checks the data arguments of `Model.fit`, and chooses the adapter for them."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import keras
import tensorflow as tf

from tfrobust.core.guards.tfdata.pipeline_ops import describe
from tfrobust.core.training import keras_private
from tfrobust.core.training.adapters.adapter import Adapter
from tfrobust.core.training.adapters.arrays import ArrayAdapter
from tfrobust.core.training.adapters.dataset import DatasetAdapter
from tfrobust.core.training.adapters.generator import GeneratorAdapter
from tfrobust.core.training.adapters.loader import LoaderAdapter
from tfrobust.core.training.adapters.py_dataset import PyDatasetAdapter
from tfrobust.core.training.adapters.zipped import ZippedFlowsAdapter, flows_in
from tfrobust.faults import Account, UsageError

_KERAS_2 = ("tf_keras", "tensorflow.python.keras")
_BATCHED_KINDS = (tf.data.Dataset, keras.utils.PyDataset, Iterator)


def require_keras_3(model: Any) -> None:
    """Raises `UsageError` unless `model` is a Keras 3 model."""
    if isinstance(model, keras.Model):
        return
    if any(each.__module__.startswith(_KERAS_2) for each in type(model).__mro__):
        raise UsageError(
            "This is a Keras 2 (tf_keras) model, and tfrobust needs Keras 3. Build it with "
            "`import keras`, and unset TF_USE_LEGACY_KERAS."
        )
    raise UsageError(f"The model is a {type(model).__name__}. Pass a keras.Model of Keras 3.")


def either(dataset: Any, x: Any) -> Any:
    """Returns the data, which may be passed as `dataset` or, as to Keras, as `x`."""
    if (dataset is None) == (x is None):
        raise UsageError("Pass the data once: as the second argument, or as x.")
    return x if dataset is None else dataset


def adapter_for(
    x: Any,
    y: Any,
    sample_weight: Any,
    *,
    batch_size: int | None,
    steps: int | None,
    shuffle: Any,
    account: Account,
) -> Adapter:
    """Returns the adapter for any input that Keras takes."""
    if isinstance(x, tf.distribute.DistributedDataset):
        raise UsageError("Pass the tf.data.Dataset itself: it is distributed for you.")
    if isinstance(x, _BATCHED_KINDS) and (y is not None or sample_weight is not None):
        raise UsageError(
            f"A {type(x).__name__} gives its own targets and weights. Drop y and sample_weight."
        )
    if isinstance(x, tf.data.Dataset):
        loader = describe(x).settings.get("loader")
        return LoaderAdapter(loader, account) if loader else DatasetAdapter(x, account)
    if isinstance(x, keras.utils.PyDataset):
        return PyDatasetAdapter(x, account, shuffle=bool(shuffle))
    if flows := flows_in(x):
        return ZippedFlowsAdapter(flows, account, is_endless=steps is not None)
    if isinstance(x, Iterator):
        return GeneratorAdapter(x, account)
    batching = {"batch_size": batch_size, "steps": steps, "shuffle": shuffle}
    if _are_arrays(x):
        return ArrayAdapter((x, y, sample_weight), account, **batching)
    return DatasetAdapter(keras_private.adapt(x, y, sample_weight, **batching), account)


def split_arrays(arrays: tuple[Any, ...], fraction: float) -> tuple[Any, Any]:
    """Holds out the last `fraction` of the samples, as `validation_split` does."""
    if not _are_arrays(arrays):
        raise UsageError("validation_split needs arrays. For other inputs, pass validation_data.")
    count = keras.tree.flatten(arrays)[0].shape[0]
    cut = math.floor(count * (1.0 - fraction))
    if not 0 < cut < count:
        raise UsageError(f"validation_split={fraction} leaves one side of {count} samples empty.")

    def rows(part: slice) -> Any:
        return keras.tree.map_structure(lambda a: None if a is None else a[part], arrays)

    return rows(slice(cut)), rows(slice(cut, None))


def class_weighting(class_weight: Mapping[Any, float]) -> Callable[[Any], Any]:
    """Returns a traceable function that gives a batch the sample weights of its classes."""
    weights = {int(label): float(weight) for label, weight in class_weight.items()}
    table = [weights.get(label, 1.0) for label in range(max(weights) + 1)]

    def weigh(data: Any) -> Any:
        x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(data)
        if sample_weight is not None:
            raise UsageError("Pass class_weight or sample weights, not both.")
        if keras.tree.is_nested(y):
            raise UsageError("class_weight needs a model with one output. Use sample weights.")
        labels = y
        if y.shape.rank >= 2 and y.shape[-1] is None:
            labels = tf.cond(
                tf.shape(y)[-1] > 1,
                lambda: tf.cast(tf.argmax(y, -1), tf.float32),
                lambda: tf.cast(y[..., 0], tf.float32),
            )
        elif y.shape.rank >= 2:
            labels = tf.argmax(y, -1) if y.shape[-1] > 1 else y[..., 0]
        labels = tf.cast(tf.round(tf.cast(labels, tf.float32)), tf.int32)
        listed = (labels >= 0) & (labels < len(table))
        lookup = tf.constant([*table, 1.0], keras.config.floatx())
        return x, y, tf.gather(lookup, tf.where(listed, labels, len(table)))

    return weigh


def _are_arrays(nested: Any) -> bool:
    leaves = keras.tree.flatten(nested)
    return all(leaf is None or getattr(leaf, "shape", None) is not None for leaf in leaves)
