"""Reads the steps of a pipeline from TensorFlow's private attributes.

A step whose class or attributes are not as expected is described as `opaque`. It is then run as it
was built, and the rescue says once what it could not rewrite.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
import tensorflow as tf

from tfrobust.guards.tf_private import Traced, flat_specs

Dataset: TypeAlias = tf.data.Dataset
Rebuild = Callable[[Dataset], Dataset]


@dataclasses.dataclass(frozen=True)
class Step:
    """One step of a tf.data pipeline.

    Attributes:
        kind: The name of the `Dataset` method that made it, or `opaque`. Ours are `guard`, for
            `guarded_map`, and `loader`, for `guarded_batches`.
        inputs: The data sets that it reads. For `zip`, nested as they were given.
        rebuild: Applies the same step to another data set.
        function: The user's function, for the steps that have one.
        settings: What else the rescue needs to know of this kind.
    """

    kind: str
    inputs: Any = ()
    rebuild: Rebuild = lambda dataset: dataset
    function: Traced | None = None
    settings: dict[str, Any] = dataclasses.field(default_factory=dict)


def describe(dataset: Dataset) -> Step:
    """Returns the last step of `dataset`."""
    if label := getattr(dataset, "_tfrobust_step", None):
        return label
    reader = _READERS.get(type(dataset).__name__)
    try:
        return reader(dataset) if reader else Step("opaque")
    except AttributeError:
        return Step("opaque")


def labelled(dataset: Dataset, step: Step) -> Dataset:
    """Returns a data set that we have built, which will be described as one `step` from now on."""
    dataset._tfrobust_step = step
    return dataset


def parents(dataset: Dataset) -> list[Dataset]:
    """Returns the data sets that the last step of `dataset` reads."""
    if label := getattr(dataset, "_tfrobust_step", None):
        return list(label.inputs)
    return list(getattr(dataset, "_inputs", list)())


def _traced(dataset: Any, wrapper: Any, parallel_calls: Any = None) -> Traced:
    return Traced(
        wrapper.function,
        dataset._input_dataset.element_spec,
        wrapper.output_structure,
        None if parallel_calls is None else int(parallel_calls),
    )


def _unary(kind: str, dataset: Any, method: str | None, *names: str, **settings: Any) -> Step:
    arguments = [np.asarray(getattr(dataset, name)).item() for name in names]

    def rebuild(other: Dataset) -> Dataset:
        return getattr(other, method)(*arguments) if method else other

    return Step(kind, (dataset._input_dataset,), rebuild, settings=settings)


def _map(dataset: Any) -> Step:
    function = _traced(dataset, dataset._map_func, getattr(dataset, "_num_parallel_calls", None))
    return Step("map", (dataset._input_dataset,), function=function)


def _filter(dataset: Any) -> Step:
    return Step("filter", (dataset._input_dataset,), function=_traced(dataset, dataset._predicate))


def _take_while(dataset: Any) -> Step:
    predicate = _traced(dataset, dataset._predicate)
    whole = type(predicate.input_spec) is tuple
    return Step(
        "regroup",
        (dataset._input_dataset,),
        lambda other: other.take_while(lambda *parts: predicate(parts if whole else parts[0])),
    )


def _flat_map(dataset: Any) -> Step:
    """Describes `flat_map` and `interleave`. `rebuild` takes the function's results."""
    cycle, block = getattr(dataset, "_cycle_length", 1), getattr(dataset, "_block_length", 1)
    calls = getattr(dataset, "_num_parallel_calls", None)

    def rebuild(inner: Dataset) -> Dataset:
        if int(cycle) == 1:
            return inner.flat_map(lambda each: each)
        return inner.interleave(lambda each: each, cycle, block, num_parallel_calls=calls)

    return Step("flat_map", (dataset._input_dataset,), rebuild, _traced(dataset, dataset._map_func))


def _shuffle(dataset: Any) -> Step:
    size, reshuffles = dataset._buffer_size, dataset._reshuffle_each_iteration in (None, True)
    seeds = int(dataset._seed), int(dataset._seed2)

    def rebuild(other: Dataset, seeds: tuple[int, int] = seeds) -> Dataset:
        flat = flat_specs(other.element_spec)
        variant = tf.raw_ops.ShuffleDatasetV3(
            input_dataset=tf.data.experimental.to_variant(other),
            buffer_size=size,
            seed=seeds[0],
            seed2=seeds[1],
            seed_generator=tf.raw_ops.DummySeedGenerator(),
            reshuffle_each_iteration=reshuffles,
            output_types=[spec.dtype for spec in flat],
            output_shapes=[spec.shape for spec in flat],
        )
        shuffled = tf.data.experimental.from_variant(variant, other.element_spec)
        # The variant does not keep alive the Python functions that `other` calls.
        shuffled._tfrobust_input = other
        return shuffled

    settings = {"seeded": seeds != (0, 0), "reshuffles": reshuffles, "reseed": rebuild}
    return Step("shuffle", (dataset._input_dataset,), rebuild, settings=settings)


def _batch(dataset: Any) -> Step:
    settings = {"size": int(dataset._batch_size), "whole": bool(dataset._drop_remainder)}
    source = dataset._input_dataset
    if type(source).__name__ == "_DenseToRaggedDataset":  # The first half of `ragged_batch`.
        splits = [
            leaf.row_splits_dtype
            for leaf in tf.nest.flatten(source.element_spec)
            if isinstance(leaf, tf.RaggedTensorSpec)
        ]
        return Step("batch", (source._input_dataset,), settings={**settings, "ragged": splits})
    return Step("batch", (source,), settings=settings)


def _padded_batch(dataset: Any) -> Step:
    node = _batch(dataset)
    padding = dataset._padded_shapes, dataset._padding_values
    return dataclasses.replace(node, settings={**node.settings, "padding": padding})


def _unbatch(dataset: Any) -> Step:
    source = dataset._input_dataset
    if type(source).__name__ == "_RestructuredDataset":
        # `unbatch` first flattens each element with a map of its own.
        source = source._input_dataset._input_dataset
    return Step("unbatch", (source,), lambda other: other.unbatch())


def _records(dataset: Any) -> Step:
    arguments = dataset._compression_type, dataset._buffer_size, dataset._num_parallel_reads
    return Step(
        "tfrecord",
        (dataset._filenames,),
        lambda names: tf.data.TFRecordDataset(names, *arguments),
    )


def _cache(dataset: Any) -> Step:
    in_memory = dataset._filename.numpy() == b""
    return _unary("cache" if in_memory else "regroup", dataset, "cache", "_filename")


_READERS: dict[str, Callable[[Any], Step]] = {
    "_TensorSliceDataset": lambda d: Step("memory", settings={"tensors": d._tensors, "rows": True}),
    "_TensorDataset": lambda d: Step("memory", settings={"tensors": d._tensors}),
    "_RangeDataset": lambda d: Step("memory", settings={"tensors": [d._start, d._stop, d._step]}),
    "_RandomDataset": lambda d: Step("memory", settings={"tensors": []}),
    "TFRecordDatasetV2": _records,
    "_MapDataset": _map,
    "_ParallelMapDataset": _map,
    "_FilterDataset": _filter,
    "_TakeWhileDataset": _take_while,
    "_FlatMapDataset": _flat_map,
    "_InterleaveDataset": _flat_map,
    "_ParallelInterleaveDataset": _flat_map,
    "_ShuffleDataset": _shuffle,
    "_BatchDataset": _batch,
    "_ParallelBatchDataset": _batch,
    "_PaddedBatchDataset": _padded_batch,
    "_UnbatchDataset": _unbatch,
    "CacheDataset": _cache,
    "_OptionsDataset": lambda d: _unary("options", d, None),
    "_PrefetchDataset": lambda d: _unary("prefetch", d, "prefetch", "_buffer_size"),
    "_RepeatDataset": lambda d: _unary("repeat", d, "repeat", "_count"),
    "_TakeDataset": lambda d: _unary("take", d, "take", "_count"),
    "_SkipDataset": lambda d: _unary("skip", d, "skip", "_count"),
    "_ShardDataset": lambda d: _unary("shard", d, "shard", "_num_shards", "_index"),
    "_IgnoreErrorsDataset": lambda d: _unary("ignore_errors", d, None),
    "_AssertCardinalityDataset": lambda d: _unary("options", d, None),
    "_ZipDataset": lambda d: Step("zip", d._datasets),
    "_ConcatenateDataset": lambda d: Step("concatenate", tuple(d._input_datasets)),
}
