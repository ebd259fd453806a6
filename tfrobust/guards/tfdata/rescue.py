"""Rebuilds a user's pipeline with guards, so that it loses only its bad samples."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeAlias

import tensorflow as tf

from tfrobust.faults import SampleId, UsageError
from tfrobust.guards.batch_loader import BatchLoader, Share
from tfrobust.guards.ledger import Ledger
from tfrobust.guards.python_function import PythonFunction
from tfrobust.guards.tf_private import Traced
from tfrobust.guards.tfdata.batching import batch_stream
from tfrobust.guards.tfdata.functions import is_infallible, is_stateful
from tfrobust.guards.tfdata.graph_guard import guard_functions
from tfrobust.guards.tfdata.inspection import can_fail, files_in, kinds_in, settings_in, steps_of
from tfrobust.guards.tfdata.joins import ZIP_ADVICE, common_batch, merge_streams, zip_streams
from tfrobust.guards.tfdata.keys import Catalogue, could_name_files, rows_of
from tfrobust.guards.tfdata.python_guard import guard_python
from tfrobust.guards.tfdata.records import RecordFiles, without_missing_files
from tfrobust.guards.tfdata.steps import Step, describe, parents
from tfrobust.guards.tfdata.stream import Stream, is_full, keyed, length_of, unbox

Dataset: TypeAlias = tf.data.Dataset


@tf.autograph.experimental.do_not_convert
def guard_alone(dataset: Dataset, function: Traced | PythonFunction, ledger: Ledger) -> Dataset:
    """Returns `dataset` mapped under one guard. Errors of its earlier steps reach the reader."""
    rescue = Rescue(ledger)
    stream = rescue.as_built(dataset) if can_fail(dataset) else rescue.build(dataset)
    ledger.account.total = stream.total
    return _guarded(stream, function).boxed().values("samples")


def _guarded(stream: Stream, function: Traced | PythonFunction) -> Stream:
    if isinstance(function, PythonFunction):
        return guard_python(stream, function)
    return guard_functions(stream, [function])


class Rescue:
    """Walks a pipeline from its end, with one method for each kind of step.

    Args:
        ledger: Where the rebuilt steps report.
        seed: Given to the shuffles that have none, so that their order can be had again.
        share: The part of each batch to read, on one worker of several.

    Attributes:
        ledgers: `ledger`, and those of the guards among the steps that run as they were built.
        divided: Whether the batches hold only `share`.
        unguarded: The steps that could not be rewritten, whose errors reach the reader.
        fragile_zip: Whether such an error may put zipped data sets out of step.
        record_files: The TFRecord files that it may read.
    """

    def __init__(self, ledger: Ledger, seed: int | None = None, share: Share | None = None) -> None:
        self.ledgers = [ledger]
        self.unguarded: list[str] = []
        self.record_files: list[RecordFiles] = []
        self.fragile_zip = self.divided = False
        self._ledger, self._seed, self._share = ledger, seed, share
        self._catalogue = Catalogue()
        self._first_keys: dict[Dataset, int] = {}
        self._next_position = 0
        self._is_zipped = False

    @tf.autograph.experimental.do_not_convert
    def batches(self, dataset: Dataset) -> Stream:
        """Returns the `(keys, batch)` pairs of a whole pipeline. On clean data they are its own."""
        stream = self.build(dataset).settled()
        options = tf.data.Options().merge(dataset.options())
        # Either would move our small maps to other threads, which costs ten times their work.
        options.experimental_optimization.map_and_batch_fusion = False
        options.experimental_optimization.map_parallelization = False
        options.experimental_warm_start = False
        outline = dataset if length_of(dataset) and not self.divided else stream.outline
        return stream.but(elements=stream.elements.with_options(options), outline=outline)

    def build(self, dataset: Dataset, share: Share | None = None) -> Stream:
        """Returns the stream of `dataset`, or of one worker's `share` of its elements."""
        step = describe(dataset)
        # These keep each element in its place, so a worker need not decode the others' samples.
        if step.kind == "guard":
            self._ledger.logs += step.settings["ledger"].logs
            return _guarded(self.build(step.inputs[0], share), step.settings["function"])
        if step.kind == "map":
            return self._map(step, share)
        if step.kind in ("options", "ignore_errors", "prefetch"):
            return self.build(step.inputs[0], share).then(step.rebuild)
        methods: dict[str, Callable[[Dataset, Step], Stream]] = {
            "memory": self._memory,
            "loader": self._loader,
            "tfrecord": self._tfrecord,
            "shuffle": self._shuffle,
            "repeat": self._repeat,
            "filter": self._filter,
            "batch": self._batch,
            "flat_map": self._flat_map,
            "unbatch": self._unbatch,
            "regroup": self._regroup,
            "zip": self._zip,
            "concatenate": self._concatenate,
            **dict.fromkeys(("take", "skip", "shard", "cache"), self._select),
        }
        return _shared(methods.get(step.kind, self.as_built)(dataset, step), share)

    def as_built(self, dataset: Dataset, _step: Step | None = None) -> Stream:
        """Reads `dataset` with no change to its steps."""
        self.ledgers += settings_in(dataset, "ledger")
        for each, step in steps_of(dataset):
            if step.kind == "zip":
                self._check_unguarded_zip(each)
        if parents(dataset):
            self.unguarded.append(type(dataset).__name__.strip("_"))
        return self._source(dataset, fallible=True)

    def _source(
        self, dataset: Dataset, identify: Callable[[int], SampleId] | None = None, **known: Any
    ) -> Stream:
        """Keys elements by their position, which follows on from those of the earlier sources."""
        total, start = length_of(dataset), self._next_position
        if dataset not in self._first_keys:
            by_position = identify or (lambda place: SampleId(None, start + place))
            self._first_keys[dataset] = self._catalogue.add(by_position)
            self._next_position += total or 0
        return self._stream(keyed(dataset, self._first_keys[dataset]), dataset, total, **known)

    def _stream(self, pairs: Dataset, outline: Dataset, total: int | None, **known: Any) -> Stream:
        known.update(ledger=self._ledger, catalogue=self._catalogue)
        spec = pairs.element_spec[1]
        return Stream(elements=pairs, spec=spec, outline=outline, total=total, **known)

    def _memory(self, dataset: Dataset, step: Step) -> Stream:
        columns = step.settings["tensors"] if "rows" in step.settings else ()
        identify = rows_of(columns, distinct=self._is_zipped)
        return self._source(dataset, identify, named=bool(identify), stable=True)

    def _loader(self, _dataset: Dataset, step: Step) -> Stream:
        given: BatchLoader = step.settings["loader"]
        self._ledger.logs += given.ledger.logs
        self.divided |= self._share is not None
        loader = BatchLoader(given.source, given.size, self._ledger, self._share or Share())
        batches = loader.as_dataset(self._catalogue.add(given.source.identify))
        flags = dict.fromkeys(("named", "stable", "repeated", "shifted"), True)
        outline = Dataset.range(loader.length)
        return self._stream(batches, outline, given.source.total, batch_size=loader.size, **flags)

    def _check_unguarded_zip(self, dataset: Dataset) -> None:
        if sum(map(_is_data, parents(dataset))) < 2:
            return
        if kinds_in(dataset) & {"guard", "loader", "ignore_errors"}:
            raise UsageError(f"One side of a zip drops its bad samples alone. {ZIP_ADVICE}")
        self.fragile_zip |= can_fail(dataset)

    def _map(self, step: Step, share: Share | None) -> Stream:
        """Guards a run of maps as one, since each guard has a cost."""
        assert step.function is not None
        functions, source = [step.function], step.inputs[0]
        while (earlier := describe(source)).kind == "map" and not is_stateful(step.function):
            assert earlier.function is not None
            if could_name_files(source.element_spec) or is_stateful(earlier.function):
                break
            functions.insert(0, earlier.function)
            source = earlier.inputs[0]
        return guard_functions(self.build(source, share), functions)

    def _select(self, _dataset: Dataset, step: Step) -> Stream:
        return self.build(step.inputs[0]).then(step.rebuild)

    def _repeat(self, _dataset: Dataset, step: Step) -> Stream:
        return self.build(step.inputs[0]).but(repeated=True).then(step.rebuild)

    def _shuffle(self, dataset: Dataset, step: Step) -> Stream:
        settings = step.settings
        if not (settings["seeded"] or settings["reshuffles"]):
            # Its one order was drawn inside TensorFlow, and a split may rest on it.
            if kinds_in(dataset) <= {"memory", "shuffle", "take", "skip"}:
                return self._source(dataset, stable=True)
            return self.as_built(dataset)
        stream = self.build(step.inputs[0])
        if settings["seeded"] or self._seed is None:
            return stream.but(elements=step.rebuild(stream.elements))
        # Two branches of a zip that shuffle without a seed are not paired to begin with.
        seeds = (self._seed, 1 + len(list(steps_of(dataset))))
        return stream.but(elements=settings["reseed"](stream.elements, seeds))

    def _filter(self, dataset: Dataset, step: Step) -> Stream:
        stream, predicate = self.build(step.inputs[0]), step.function
        assert predicate is not None

        def keeps(_key: tf.Tensor, *rest: Any) -> tf.Tensor:
            if not stream.guarded:
                return predicate(rest[0])
            return tf.cond(
                is_full(rest[1]),
                lambda: predicate(unbox(rest[1], stream.spec)),
                lambda: tf.constant(True),
            )

        return stream.but(
            elements=stream.elements.filter(keeps),
            outline=dataset,
            fallible=stream.fallible or not is_infallible(predicate),
            shifted=stream.shifted or stream.guarded,
        )

    def _batch(self, _dataset: Dataset, step: Step) -> Stream:
        source = step.inputs[0]
        share = None if kinds_in(source) & {"batch", "loader"} else self._share
        return self._batched(self.build(source, share), step, share)

    def _batched(self, stream: Stream, step: Step, share: Share | None) -> Stream:
        settings = dict(step.settings)
        if share is not None:
            self.divided = True
            settings["size"] = -(-settings["size"] // share.workers)
        return batch_stream(stream, **settings)

    def _flat_map(self, dataset: Dataset, step: Step) -> Stream:
        assert step.function is not None
        source = step.inputs[0]
        if describe(source).kind == "memory" and not could_name_files(source.element_spec):
            return self._source(dataset, fallible=True)  # `from_generator` is built this way.
        if source.element_spec == tf.TensorSpec((), tf.string):
            self.record_files.append(RecordFiles(files_in(source), step.function))
        inner = guard_functions(self.build(source), [step.function])
        return self._rekeyed(dataset, step.rebuild(inner.values("inputs")))

    def _unbatch(self, dataset: Dataset, step: Step) -> Stream:
        return self._rekeyed(dataset, step.rebuild(self.build(step.inputs[0]).values("inputs")))

    def _regroup(self, dataset: Dataset, step: Step) -> Stream:
        return self._rekeyed(dataset, step.rebuild(self.build(step.inputs[0]).values("samples")))

    def _rekeyed(self, dataset: Dataset, values: Dataset) -> Stream:
        """Gives new keys to the results of a step that cannot carry them."""
        self._next_position = 0
        return self._source(values, fallible=True, shifted=True).but(outline=dataset)

    def _tfrecord(self, dataset: Dataset, step: Step) -> Stream:
        names = step.inputs[0]
        self.record_files.append(RecordFiles(files_in(names), step.rebuild))
        paths = self.build(names).values("files")
        present = without_missing_files(paths, files_in(names), self._ledger)
        return self._rekeyed(dataset, step.rebuild(present))

    def _zip(self, dataset: Dataset, step: Step) -> Stream:
        nested, batch = common_batch(step.inputs)
        branches = tf.nest.flatten(nested)
        tried = list(map(Rescue(Ledger(), self._seed).build, branches))
        are_pairs = sum(map(_is_data, branches)) > 1
        if are_pairs and any(stream.shifted or stream.batched for stream in tried):
            return self.as_built(dataset)
        self.fragile_zip |= are_pairs and any(stream.fallible for stream in tried)
        streams, start, was_zipped = [], self._next_position, self._is_zipped
        for branch in branches:
            self._next_position, self._is_zipped = start, True
            streams.append(self.build(branch))
        stream = zip_streams(streams, nested)
        self._next_position, self._is_zipped = start + (stream.total or 0), was_zipped
        if batch is None:
            return stream
        return self._batched(_shared(stream, self._share), batch, self._share)

    def _concatenate(self, dataset: Dataset, step: Step) -> Stream:
        streams = list(map(self.build, step.inputs))
        if len({stream.batched for stream in streams}) > 1:
            return self.as_built(dataset)
        return merge_streams(streams, lambda two: two[0].concatenate(two[1]), dataset.element_spec)


def _shared(stream: Stream, share: Share | None) -> Stream:
    return stream.then(lambda each: each.shard(share.workers, share.worker)) if share else stream


def _is_data(branch: Dataset) -> bool:
    """Returns whether a branch of a zip is more than the counter that `enumerate` makes."""
    return kinds_in(branch) != {"opaque"}
