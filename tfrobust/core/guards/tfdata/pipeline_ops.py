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

from tfrobust.core.guards.tf_private import Traced, flat_specs, seed_generator

Dataset: TypeAlias = tf.data.Dataset
Rebuild = Callable[[Any], Dataset]


@dataclasses.dataclass(frozen=True)
class PipelineOp:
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


def describe(dataset: Dataset) -> PipelineOp:
    """Returns the last step of `dataset`."""
    if label := getattr(dataset, "_tfrobust_step", None):
        return label
    reader = _READERS.get(type(dataset).__name__)
    try:
        return reader(dataset) if reader else PipelineOp("opaque")
    except (AttributeError, TypeError):  # The second, for a setting that is computed in a graph.
        return PipelineOp("opaque")


def labelled(dataset: Dataset, step: PipelineOp) -> Dataset:
    """Returns a data set that we have built, which will be described as one `step` from now on."""
    dataset._tfrobust_step = step
    return dataset


def parents(dataset: Dataset) -> list[Dataset]:
    """Returns the data sets that the last step of `dataset` reads."""
    if label := getattr(dataset, "_tfrobust_step", None):
        return list(label.inputs)
    return list(getattr(dataset, "_inputs", list)())


def _value(setting: Any) -> Any:
    """Returns a setting as a Python value."""
    if (value := tf.get_static_value(setting)) is None:
        raise TypeError("It is not a constant.")
    return np.asarray(value).tolist()


def _traced(dataset: Any, wrapper: Any, parallel_calls: Any = None) -> Traced:
    return Traced(
        wrapper.function,
        dataset._input_dataset.element_spec,
        wrapper.output_structure,
        None if parallel_calls is None else _value(parallel_calls),
    )


def _unary(kind: str, dataset: Any, method: str | None, *names: str, **settings: Any) -> PipelineOp:
    arguments = [getattr(dataset, name) for name in names]

    def rebuild(other: Dataset) -> Dataset:
        return getattr(other, method)(*map(_own_node, arguments)) if method else other

    return PipelineOp(kind, (dataset._input_dataset,), rebuild, settings=settings)


def _own_node(count: Any) -> Any:
    """tf.data's optimizer crashes on a count that is not the first output of its operation."""
    return tf.identity(count) if tf.is_symbolic_tensor(count) and count.value_index else count


def _prefetch(dataset: Any) -> PipelineOp:
    size = _value(dataset._buffer_size)  # TensorFlow 2.17 takes no tensor here.
    return PipelineOp("prefetch", (dataset._input_dataset,), lambda other: other.prefetch(size))


def _map(dataset: Any) -> PipelineOp:
    function = _traced(dataset, dataset._map_func, getattr(dataset, "_num_parallel_calls", None))
    return PipelineOp("map", (dataset._input_dataset,), function=function)


def _filter(dataset: Any, method: str = "filter") -> PipelineOp:
    predicate = _traced(dataset, dataset._predicate)
    return PipelineOp(
        "filter", (dataset._input_dataset,), function=predicate, settings={"method": method}
    )


def _flat_map(dataset: Any) -> PipelineOp:
    """Describes `flat_map` and `interleave`. `rebuild` takes the function's results."""
    cycle, block = (
        _value(getattr(dataset, "_cycle_length", 1)),
        getattr(dataset, "_block_length", 1),
    )
    calls = getattr(dataset, "_num_parallel_calls", None)

    def rebuild(inner: Dataset) -> Dataset:
        if type(dataset).__name__ == "ParallelInterleaveDataset":  # It has an order of its own.
            ahead = dataset._buffer_output_elements, dataset._prefetch_input_elements
            return type(dataset)(inner, lambda each: each, cycle, block, False, *ahead)
        if cycle == 1:
            return inner.flat_map(lambda each: each)
        return inner.interleave(lambda each: each, cycle, block, num_parallel_calls=calls)

    function, source = _traced(dataset, dataset._map_func), dataset._map_func._func
    return PipelineOp("flat_map", (dataset._input_dataset,), rebuild, function, {"source": source})


def _group_by_window(dataset: Any) -> PipelineOp:
    number, reduce = tf.TensorSpec([], tf.int64), dataset._reduce_func
    window = tf.data.DatasetSpec(dataset._input_dataset.element_spec)
    settings = {
        "reduce": Traced(reduce.function, (number, window), reduce.output_structure),
        "size_of": Traced(dataset._window_size_func.function, number, number),
    }
    key = _traced(dataset, dataset._key_func)
    return PipelineOp("group_by_window", (dataset._input_dataset,), function=key, settings=settings)


def _choose(dataset: Any) -> PipelineOp:
    """Describes `choose_from_datasets` and `sample_from_datasets`. `rebuild` takes a list."""
    choices, stops = dataset._selector_input, dataset._stop_on_empty_dataset
    return PipelineOp(
        "choose", dataset._data_inputs, lambda each: type(dataset)(choices, each, stops)
    )


def _concatenate(dataset: Any) -> PipelineOp:
    return PipelineOp(
        "concatenate", dataset._input_datasets, lambda two: two[0].concatenate(two[1])
    )


def _shuffle(dataset: Any) -> PipelineOp:
    size, reshuffles = dataset._buffer_size, dataset._reshuffle_each_iteration in (None, True)
    seeds = dataset._seed, dataset._seed2
    is_seeded = not tf.executing_eagerly() or any(map(int, seeds))
    # Its one order was drawn inside TensorFlow, and a split may rest on it.
    is_frozen = not (is_seeded or reshuffles)

    def rebuild(other: Dataset, seeds: tuple[Any, Any] = seeds) -> Dataset:
        flat = flat_specs(other.element_spec)
        variant = tf.raw_ops.ShuffleDatasetV3(
            input_dataset=tf.data.experimental.to_variant(other),
            buffer_size=size,
            seed=seeds[0],
            seed2=seeds[1],
            seed_generator=seed_generator(dataset)
            if is_frozen
            else tf.raw_ops.DummySeedGenerator(),
            reshuffle_each_iteration=reshuffles,
            output_types=[spec.dtype for spec in flat],
            output_shapes=[spec.shape for spec in flat],
        )
        shuffled = tf.data.experimental.from_variant(variant, other.element_spec)
        # The variant does not keep alive the Python functions that `other` calls.
        shuffled._tfrobust_input = other
        return shuffled

    settings = {
        "seeded": is_seeded,
        "seeds": seeds,
        "reshuffles": reshuffles,
        "is_frozen": is_frozen,
        "reseed": rebuild,
    }
    return PipelineOp("shuffle", (dataset._input_dataset,), rebuild, settings=settings)


def _batch(dataset: Any) -> PipelineOp:
    settings = {"size": _value(dataset._batch_size), "whole": _value(dataset._drop_remainder)}
    source = dataset._input_dataset
    if type(source).__name__ == "_DenseToRaggedDataset":  # The first half of `ragged_batch`.
        splits = [
            leaf.row_splits_dtype
            for leaf in tf.nest.flatten(source.element_spec)
            if isinstance(leaf, tf.RaggedTensorSpec)
        ]
        return PipelineOp(
            "batch", (source._input_dataset,), settings={**settings, "ragged": splits}
        )
    return PipelineOp("batch", (source,), settings=settings)


def _map_and_batch(dataset: Any) -> PipelineOp:
    function = _traced(dataset, dataset._map_func, dataset._num_parallel_calls_t)
    source, is_tuple = dataset._input_dataset, type(function.input_spec) is tuple
    mapped = source.map(lambda *parts: function(parts if is_tuple else parts[0]))
    labelled(mapped, PipelineOp("map", (source,), function=function))
    step = _batch(mapped.batch(dataset._batch_size_t, dataset._drop_remainder_t))
    labelled(dataset, step)
    return step


def _parse_example(dataset: Any) -> PipelineOp:
    """Describes the step with which `make_batched_features_dataset` parses, as a `map`."""
    parsed = dataset._input_dataset.map(
        lambda records: tf.io.parse_example(records, dataset._features),
        dataset._num_parallel_calls,
    )
    if parsed.element_spec != dataset.element_spec:
        return PipelineOp("opaque")
    return describe(labelled(dataset, _map(parsed)))


def _padded_batch(dataset: Any) -> PipelineOp:
    node = _batch(dataset)
    padding = dataset._padded_shapes, dataset._padding_values
    return dataclasses.replace(node, settings={**node.settings, "padding": padding})


def _batches_read(dataset: Any) -> Dataset:
    """Returns the input of `unbatch` or `rebatch`, less the map with which they flatten it."""
    source = dataset._input_dataset
    if type(source).__name__ == "_RestructuredDataset":
        return source._input_dataset._input_dataset
    return source


def _rebatch(dataset: Any) -> PipelineOp:
    size = int(np.max(_value(dataset._batch_sizes)))
    step = _unary("rebatch", dataset, "rebatch", "_batch_sizes", "_drop_remainder", largest=size)
    return dataclasses.replace(step, inputs=(_batches_read(dataset),))


def _reader(dataset: Any, kind: str, *names: str) -> PipelineOp:
    """Describes the reader of a tensor of file names. `names` are those of its other arguments."""
    given = {name: _value(getattr(dataset, f"_{name}")) for name in ("buffer_size", *names)}
    given = {name: value for name, value in given.items() if value != []}
    defaults = [(_value(each), each.dtype) for each in getattr(dataset, "_record_defaults", ())]
    reader = type(dataset)

    def opened(name: Any, compression: str) -> Dataset:
        columns = [[tf.constant(*each) for each in defaults]] if defaults else []
        return reader(name, *columns, compression_type=compression, **given)

    form = {
        "kind": kind,
        "open": opened,
        "compression": _value(dataset._compression_type).decode(),
        "header": given.get("header", False),
        "sizes": [given[name] for name in _FIXED if name in given],
        "delimiter": given["field_delim"].decode() if given.get("use_quote_delim") else None,
    }
    return PipelineOp("reader", settings={"names": dataset._filenames, "format": form})


def _cache(dataset: Any) -> PipelineOp:
    if prefix := _value(dataset._filename):
        return _unary("file_cache", dataset, "cache", "_filename", prefix=prefix)
    return _unary("cache", dataset, "cache")


_CSV = "header", "field_delim", "use_quote_delim", "na_value", "select_cols", "exclude_cols"
_WINDOW = "_size", "_shift", "_stride", "_drop_remainder"
_FIXED = "record_bytes", "header_bytes", "footer_bytes"

_READERS: dict[str, Callable[[Any], PipelineOp]] = {
    "_TensorSliceDataset": lambda d: PipelineOp(
        "memory", settings={"tensors": d._tensors, "rows": True}
    ),
    "_TensorDataset": lambda d: PipelineOp("memory", settings={"tensors": d._tensors}),
    "_RangeDataset": lambda d: PipelineOp(
        "memory", settings={"tensors": [d._start, d._stop, d._step], "range": True}
    ),
    "_ListDataset": lambda d: PipelineOp("memory", settings={"tensors": d._tensors}),
    "_RandomDataset": lambda d: PipelineOp("memory", settings={"tensors": []}),
    "TFRecordDatasetV2": lambda d: _flat_map(d._impl),
    "TextLineDatasetV2": lambda d: _flat_map(d._impl),
    "FixedLengthRecordDatasetV2": lambda d: _flat_map(d._impl),
    "_TFRecordDataset": lambda d: _reader(d, "tfrecord"),
    "_TextLineDataset": lambda d: _reader(d, "text"),
    "_FixedLengthRecordDataset": lambda d: _reader(d, "fixed", *_FIXED),
    "CsvDatasetV2": lambda d: _reader(d, "csv", *_CSV),
    "_MapDataset": _map,
    "_ParallelMapDataset": _map,
    "_ParseExampleDataset": _parse_example,
    "_FilterDataset": _filter,
    "_TakeWhileDataset": lambda d: _filter(d, "take_while"),
    "_FlatMapDataset": _flat_map,
    "_InterleaveDataset": _flat_map,
    "_ParallelInterleaveDataset": _flat_map,
    "ParallelInterleaveDataset": _flat_map,
    "_GroupByWindowDataset": _group_by_window,
    "_DirectedInterleaveDataset": _choose,
    "_RebatchDataset": _rebatch,
    "_ShuffleDataset": _shuffle,
    "_BatchDataset": _batch,
    "_ParallelBatchDataset": _batch,
    "_MapAndBatchDataset": _map_and_batch,
    "_WindowDataset": lambda d: _unary("window", d, "window", *_WINDOW),
    "_PaddedBatchDataset": _padded_batch,
    "_UnbatchDataset": lambda d: PipelineOp("unbatch", (_batches_read(d),), Dataset.unbatch),
    "CacheDataset": _cache,
    "_OptionsDataset": lambda d: _unary("options", d, None),
    "DatasetV1Adapter": lambda d: describe(d._dataset),
    # The loop copies each batch to its devices ahead of the step.
    "_CopyToDeviceDataset": lambda d: _unary("options", d, None),
    "_PrefetchDataset": _prefetch,
    "_RepeatDataset": lambda d: _unary("repeat", d, "repeat", "_count", times=_value(d._count)),
    "_TakeDataset": lambda d: _unary("take", d, "take", "_count", cut=[d._count]),
    "_SkipDataset": lambda d: _unary("skip", d, "skip", "_count", cut=[d._count]),
    "_ShardDataset": lambda d: _unary(
        "shard", d, "shard", "_num_shards", "_index", cut=[d._num_shards, d._index]
    ),
    "_IgnoreErrorsDataset": lambda d: _unary("ignore_errors", d, None),
    "_AssertCardinalityDataset": lambda d: _unary("options", d, None),
    "_ZipDataset": lambda d: PipelineOp("zip", d._datasets),
    "_ConcatenateDataset": _concatenate,
}
