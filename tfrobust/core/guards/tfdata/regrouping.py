"""`flat_map`, `interleave`, `unbatch`, `rebatch` and bucketing for `KeyedDataset`s."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeAlias

import tensorflow as tf

from tfrobust.core.guards.tf_private import inline_map, traced
from tfrobust.core.guards.tfdata.functions import are_alike
from tfrobust.core.guards.tfdata.keyed_dataset import KeyedDataset, blank, is_full, unbox
from tfrobust.core.guards.tfdata.pipeline_ops import PipelineOp

Dataset: TypeAlias = tf.data.Dataset

_BATCHING = {"BatchDatasetV2", "PaddedBatchDatasetV2"}
_NEEDING_A_GUARD = "TFRecordDataset", "TextLineDataset", "CSVDataset", "FixedLength", "MapDataset"


def python_source(op: PipelineOp) -> Callable[[Any], Dataset] | None:
    """Returns the Python function of a `flat_map`, if the data set that it builds needs guards.

    That inner data set exists only while the function is traced, so it must be traced again. The
    result is `None` if that gives another graph, as when a Python variable has changed since.
    """
    function, source = op.function, op.settings["source"]
    assert function is not None
    operations = {node.op.removeprefix("Parallel") for node in function.nodes}
    if not any(each.startswith(_NEEDING_A_GUARD) for each in operations):
        return None
    if "GeneratorDataset" in operations:  # Its maps are those of `from_generator` itself.
        return None

    def build(value: Any) -> Dataset:
        return source(*value) if type(value) is tuple else source(value)

    try:
        return build if are_alike(function, traced(build, function.input_spec)) else None
    except Exception:  # It needs AutoGraph, or cannot be traced twice.
        return None


def expanded(
    keyed: KeyedDataset, parts_of: Callable[[tf.Tensor, Any], KeyedDataset]
) -> KeyedDataset:
    """Turns each element into the data set that `parts_of` makes of its key and its value.

    A failed element becomes a data set of one failed element. The attributes of the result describe
    the inner elements.
    """
    made: list[KeyedDataset] = []
    keyed = (keyed.boxed() if keyed.guarded else keyed).losing_keys()

    def parts(key: tf.Tensor, value: Any) -> Dataset:
        inner = parts_of(key, value)
        made.append(inner if inner.bare else inner.boxed())
        return made[-1].elements

    def lost(key: tf.Tensor, note: tf.Tensor) -> Dataset:
        shape = made[-1].elements.element_spec[0].shape
        keys = tf.fill([side or 1 for side in shape], key)
        keys = tf.raw_ops.PlaceholderWithDefault(input=keys, shape=shape)
        return Dataset.from_tensors((keys, note, blank(made[-1].spec, is_bare=made[-1].bare)))

    def expand(key: tf.Tensor, *rest: Any) -> Dataset:
        key = tf.reshape(key, [-1])[0]
        if not keyed.guarded:
            return parts(key, rest[0])
        note, boxed = rest
        return tf.cond(
            is_full(boxed), lambda: parts(key, unbox(boxed, keyed.spec)), lambda: lost(key, note)
        )

    elements = keyed.elements.map(tf.autograph.experimental.do_not_convert(expand))
    inner = made[-1]
    return inner.replace(
        elements=elements,
        total=None,
        repeated=inner.repeated or keyed.repeated,
        fallible=inner.fallible or keyed.fallible,
        shifted=inner.shifted or keyed.shifted or keyed.guarded,
        removals=(*keyed.removals, *inner.removals),
    )


def key_for_each_row(batches: KeyedDataset) -> KeyedDataset:
    """Returns batches with as many keys as rows. A `map` may have made several of each sample."""

    def align(keys: tf.Tensor, batch: Any) -> tuple[tf.Tensor, Any]:
        rows = tf.cast(tf.shape(tf.nest.flatten(batch)[0])[0], tf.int32)
        return tf.gather(keys, tf.range(rows) * tf.shape(keys)[0] // tf.maximum(rows, 1)), batch

    batches = batches.good_samples()
    return batches.replace(elements=inline_map(batches.elements, align))


def only_batches(op: PipelineOp) -> bool:
    """Returns whether a `group_by_window` makes a batch of each window, as bucketing does."""
    kinds = {node.op for node in op.settings["reduce"].nodes if "Dataset" in node.op}
    return bool(kinds) and kinds <= _BATCHING


def bucketed(keyed: KeyedDataset, op: PipelineOp) -> KeyedDataset:
    """Applies a `group_by_window` for which `only_batches` holds."""
    bucket_of, reduce, size_of = op.function, op.settings["reduce"], op.settings["size_of"]
    assert bucket_of is not None
    keyed = keyed.good_samples()

    def batched(bucket: tf.Tensor, window: Dataset) -> Dataset:
        keys = inline_map(window, lambda key, _: key).batch(size_of(bucket))
        batches = reduce((bucket, inline_map(window, lambda _, value: value)))
        return Dataset.zip((keys.repeat(), batches))

    batches = keyed.elements.group_by_window(
        lambda _, value: bucket_of(value), batched, window_size_func=size_of
    )
    return keyed.replace(
        elements=batches, spec=batches.element_spec[1], batch_size=1, fallible=True
    )
