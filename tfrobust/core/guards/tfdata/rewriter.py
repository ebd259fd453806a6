"""Rebuilds a user's pipeline with guards, so that it loses only its bad samples."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeAlias

import tensorflow as tf

from tfrobust.core.guards.batch_loader import WorkerShard
from tfrobust.core.guards.fault_relay import FaultRelay
from tfrobust.core.guards.python_function import PythonFunction
from tfrobust.core.guards.tf_private import Traced
from tfrobust.core.guards.tfdata import regrouping
from tfrobust.core.guards.tfdata.batching import batch_stream
from tfrobust.core.guards.tfdata.file_cache import count_missing
from tfrobust.core.guards.tfdata.functions import is_infallible, is_stateful
from tfrobust.core.guards.tfdata.graph_guard import guard_functions
from tfrobust.core.guards.tfdata.inspection import (
    can_fail,
    files_in,
    kinds_in,
    last_repeat,
    settings_in,
    steps_of,
    why_read_again,
)
from tfrobust.core.guards.tfdata.joins import common_batch, map_sides, merge_streams, zip_streams
from tfrobust.core.guards.tfdata.keyed_dataset import KeyedDataset, is_full, length_of, unbox
from tfrobust.core.guards.tfdata.keys import could_name_files
from tfrobust.core.guards.tfdata.pipeline_ops import PipelineOp, Rebuild, describe, parents
from tfrobust.core.guards.tfdata.python_guard import guard_python
from tfrobust.core.guards.tfdata.repeat_position import RepeatPosition
from tfrobust.core.guards.tfdata.sources import Sources
from tfrobust.core.guards.tfdata.zips import ZIP_ADVICE, ZipWatch, is_data
from tfrobust.faults import UsageError

Dataset: TypeAlias = tf.data.Dataset

_BATCHING = {"batch", "loader", "group_by_window"}
_DROPPING = {"guard", "loader", "ignore_errors"}


@tf.autograph.experimental.do_not_convert
def guard_alone(dataset: Dataset, function: Traced | PythonFunction, relay: FaultRelay) -> Dataset:
    """Returns `dataset` mapped under one guard. Errors of its earlier steps reach the reader."""
    rescue = PipelineRewriter(relay)
    stream = rescue.as_built(dataset) if can_fail(dataset) else rescue.build(dataset)
    relay.account.total = stream.total
    relay.outages.watch(files_in(dataset))
    return _guarded(stream.replace(zips=ZipWatch(relay)), function).boxed().values().elements


@tf.autograph.experimental.do_not_convert
def for_a_look(dataset: Dataset) -> Dataset:
    """Returns the elements of `dataset`, to be read without moving its shuffles on by an order."""
    if "shuffle" not in kinds_in(dataset):
        return dataset
    return PipelineRewriter(FaultRelay()).build(dataset).values().elements


def _guarded(stream: KeyedDataset, function: Traced | PythonFunction) -> KeyedDataset:
    if isinstance(function, PythonFunction):
        return guard_python(stream, function)
    return guard_functions(stream, [function])


class PipelineRewriter:
    """Walks a pipeline from its end, with one method for each kind of step.

    Args:
        ledger: Where the rebuilt steps report.
        seed: Given to the shuffles that have none, so that their order can be had again.
        share: The part of each batch to read, on one worker of several.

    Attributes:
        ledgers: `relay`, and those of the guards among the steps that run as they were built.
        divided: Whether the batches hold only `share`.
        unguarded: The steps that could not be rewritten, whose errors reach the reader.
        fragile_zip: Whether such an error may put zipped data sets out of step.
        shuffles: The rebuilt shuffles that draw a new order for each pass.
        laps: What lets the pipeline start anywhere, if it is to be resumed and allows that.
    """

    def __init__(
        self, relay: FaultRelay, seed: int | None = None, share: WorkerShard | None = None
    ) -> None:
        self.ledgers = [relay]
        self.unguarded: list[str] = []
        self.shuffles: list[Dataset] = []
        self.laps: RepeatPosition | None = None
        self.fragile_zip = self.divided = False
        self._relay, self._seed, self._share = relay, seed, share
        self._sources = Sources(relay)
        self._endless: Dataset | None = None

    @tf.autograph.experimental.do_not_convert
    def batches(self, dataset: Dataset) -> KeyedDataset:
        """Returns the `(keys, batch)` pairs of a whole pipeline. On clean data they are its own."""
        if self._seed is not None and not why_read_again(dataset):
            self._endless = last_repeat(dataset)
        stream = self.build(dataset).settled()
        options = tf.data.Options().merge(dataset.options())
        # Either would move our small maps to other threads, which costs ten times their work.
        options.experimental_optimization.map_and_batch_fusion = False
        options.experimental_optimization.map_parallelization = False
        options.experimental_warm_start = False
        outline = dataset if length_of(dataset) and not self.divided else stream.outline
        return stream.replace(elements=stream.elements.with_options(options), outline=outline)

    def build(self, dataset: Dataset, share: WorkerShard | None = None) -> KeyedDataset:
        """Returns the stream of `dataset`, or of one worker's `share` of its elements."""
        step = describe(dataset)
        # These keep each element in its place, so a worker need not decode the others' samples.
        if step.kind == "guard":
            self._relay.logs += step.settings["ledger"].logs
            return _guarded(self.build(step.inputs[0], share), step.settings["function"])
        if step.kind == "map":
            return self._map(step, share)
        if step.kind in ("options", "ignore_errors", "prefetch"):
            return self.build(step.inputs[0], share).then(step.rebuild)
        methods: dict[str, Callable[[Dataset, PipelineOp], KeyedDataset]] = {
            "memory": self._sources.memory,
            "loader": self._loader,
            "reader": self._sources.reader,
            "shuffle": self._shuffle,
            "repeat": self._repeat,
            "filter": self._filter,
            "batch": self._batch,
            "flat_map": self._flat_map,
            "unbatch": self._unbatch,
            "rebatch": self._rebatch,
            "group_by_window": self._group_by_window,
            "window": self._window,
            "zip": self._zip,
            **dict.fromkeys(("cache", "file_cache"), self._cache),
            **dict.fromkeys(("concatenate", "choose"), self._merge),
            **dict.fromkeys(("take", "skip", "shard"), self._select),
        }
        return _shared(methods.get(step.kind, self.as_built)(dataset, step), share)

    def as_built(self, dataset: Dataset, _step: PipelineOp | None = None) -> KeyedDataset:
        """Reads `dataset` with no change to its steps."""
        self.ledgers += settings_in(dataset, "ledger")
        for each, step in steps_of(dataset):
            if step.kind == "zip":
                self._check_unguarded_zip(each)
        if parents(dataset):
            self.unguarded.append(type(dataset).__name__.strip("_"))
        drops = bool(kinds_in(dataset) & _DROPPING)
        return self._sources.counted(dataset, fallible=True, shifted=drops)

    def _loader(self, _dataset: Dataset, step: PipelineOp) -> KeyedDataset:
        self._relay.logs += step.settings["ledger"].logs
        self.divided |= self._share is not None
        return self._sources.loader(step.settings["loader"], self._share or WorkerShard())

    def _check_unguarded_zip(self, dataset: Dataset) -> None:
        if sum(map(is_data, parents(dataset))) < 2:
            return
        if kinds_in(dataset) & (_DROPPING - {"guard"}):  # A guard refuses when a sample fails.
            raise UsageError(f"One side of a zip drops its bad samples alone. {ZIP_ADVICE}")
        self.fragile_zip |= can_fail(dataset)

    def _map(self, step: PipelineOp, share: WorkerShard | None) -> KeyedDataset:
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

    def _select(self, _dataset: Dataset, step: PipelineOp) -> KeyedDataset:
        stream = self.build(step.inputs[0])
        for removal in stream.removals:
            removal.is_cut = True
        return stream.then(step.rebuild)

    def _cache(self, dataset: Dataset, step: PipelineOp) -> KeyedDataset:
        earlier = len(self.shuffles)
        stream = self.build(step.inputs[0])
        del self.shuffles[earlier:]
        is_in_memory = step.kind == "cache"
        # Files hold the values alone, so that a cache which `Model.fit` has filled can be read.
        stream = stream if is_in_memory else stream.values()
        for removal in stream.removals:
            removal.is_cached = True
        if is_in_memory:
            return stream.then(step.rebuild)
        count_missing(stream, step.settings["prefix"])
        self._sources.next_position = 0
        cached = self._from_values(stream, step)
        return cached.replace(
            outline=dataset, stable=True, total=None if stream.batched else stream.total
        )

    def _from_values(self, values: KeyedDataset, step: PipelineOp) -> KeyedDataset:
        """Applies a step to the values alone, and keys what it gives by position."""
        stream = self._sources.counted(step.rebuild(values.elements), fallible=True, shifted=True)
        return stream.replace(removals=values.removals)

    def _repeat(self, dataset: Dataset, step: PipelineOp) -> KeyedDataset:
        stream = self.build(step.inputs[0]).replace(repeated=True)
        repeated = stream.then(step.rebuild)
        if stream.total == 1 and not (stream.named or stream.batched):
            # What later steps make of the one element, as at random, are the samples.
            return self._sources.counted_anew(repeated)
        if dataset is not self._endless:
            return repeated
        self.laps = RepeatPosition()
        return repeated.replace(elements=self.laps.repeated(stream))

    def _shuffle(self, dataset: Dataset, step: PipelineOp) -> KeyedDataset:
        settings = step.settings
        if settings["is_frozen"] and kinds_in(dataset) <= {"memory", "shuffle", "take", "skip"}:
            return self._sources.counted(dataset, stable=True)  # Its seeds would cost a copy.
        stream = self.build(step.inputs[0])
        if settings["seeded"] or settings["is_frozen"] or self._seed is None:
            shuffled = step.rebuild(stream.elements)
        else:  # Two branches of a zip that shuffle without a seed are not paired to begin with.
            seeds = (self._seed, 1 + len(list(steps_of(dataset))))
            shuffled = settings["reseed"](stream.elements, seeds)
        if self._sources.outer is None:
            self.shuffles.append(shuffled)
        return stream.replace(elements=shuffled)

    def _filter(self, dataset: Dataset, step: PipelineOp) -> KeyedDataset:
        stream, predicate = self.build(step.inputs[0]), step.function
        assert predicate is not None

        def keeps(_key: tf.Tensor, *rest: Any) -> tf.Tensor:
            if not stream.guarded:
                return predicate(rest[0])
            if stream.bare:
                return tf.cond(rest[0] == "", lambda: predicate(rest[1]), lambda: tf.constant(True))
            return tf.cond(
                is_full(rest[1]),
                lambda: predicate(unbox(rest[1], stream.spec)),
                lambda: tf.constant(True),
            )

        return stream.replace(
            elements=getattr(stream.elements, step.settings["method"])(keeps),
            outline=dataset,
            fallible=stream.fallible or not is_infallible(predicate),
            shifted=stream.shifted or stream.guarded,
        )

    def _batch(self, _dataset: Dataset, step: PipelineOp) -> KeyedDataset:
        source = step.inputs[0]
        is_first = not (self._sources.outer or kinds_in(source) & _BATCHING)
        share = self._share if is_first else None
        return self._batched(self.build(source, share), step, share)

    def _batched(
        self, stream: KeyedDataset, step: PipelineOp, share: WorkerShard | None
    ) -> KeyedDataset:
        settings = dict(step.settings)
        if share is not None:
            self.divided = True
            settings["size"] = -(-settings["size"] // share.workers)
        return batch_stream(stream, **settings)

    def _undivided(self, dataset: Dataset) -> KeyedDataset:
        """Builds steps whose batches are cut anew, and so are not the ones that workers share."""
        share, self._share = self._share, None
        stream = self.build(dataset)
        self._share = share
        return stream

    def _flat_map(self, dataset: Dataset, step: PipelineOp) -> KeyedDataset:
        assert step.function is not None
        source = step.inputs[0]
        if build := regrouping.python_source(step):
            return self._expand(dataset, self._undivided(source), build, step.rebuild)
        if describe(source).kind == "memory" and not could_name_files(source.element_spec):
            return self._sources.counted(dataset, fallible=True)  # As `from_generator` is built.
        datasets = guard_functions(self._undivided(source), [step.function])
        return self._expand(dataset, datasets, lambda each: each, step.rebuild)

    def _expand(
        self, dataset: Dataset, outer: KeyedDataset, build: Callable[[Any], Dataset], join: Rebuild
    ) -> KeyedDataset:
        """Returns the elements of the data sets that `build` makes of each in `outer`."""

        def parts_of(key: tf.Tensor, value: Any) -> KeyedDataset:
            with self._sources.within(outer, key):
                return self.build(build(value))

        parts = regrouping.expanded(outer, parts_of)
        stream = parts.replace(elements=join(parts.elements), outline=dataset)
        if parts.named or parts.batched or self._sources.outer:
            return stream
        return self._sources.counted_anew(stream)

    def _unbatch(self, dataset: Dataset, step: PipelineOp) -> KeyedDataset:
        stream = self._undivided(step.inputs[0])
        if not stream.batched:
            return self._expand(dataset, stream, Dataset.from_tensor_slices, _chained)
        stream = regrouping.key_for_each_row(stream)
        rows = stream.elements.unbatch()
        return stream.replace(
            elements=rows, spec=dataset.element_spec, outline=dataset, batch_size=None
        )

    def _rebatch(self, dataset: Dataset, step: PipelineOp) -> KeyedDataset:
        stream = self._undivided(step.inputs[0])
        if not stream.batched:
            return self._from_values(stream.values(), step)
        stream = regrouping.key_for_each_row(stream)
        size, batches = step.settings["largest"], step.rebuild(stream.elements)
        return stream.replace(
            elements=batches, spec=dataset.element_spec, outline=dataset, batch_size=size
        )

    def _group_by_window(self, dataset: Dataset, step: PipelineOp) -> KeyedDataset:
        if not regrouping.only_batches(step) or kinds_in(step.inputs[0]) & _BATCHING:
            return self.as_built(dataset)
        return regrouping.bucketed(self.build(step.inputs[0]), step).replace(outline=dataset)

    def _window(self, dataset: Dataset, step: PipelineOp) -> KeyedDataset:
        values = self._undivided(step.inputs[0]).values()
        self._sources.next_position = 0
        return self._from_values(values, step).replace(outline=dataset)

    def _zip(self, dataset: Dataset, step: PipelineOp) -> KeyedDataset:
        nested, batch, functions = common_batch(step.inputs)
        branches, sources = tf.nest.flatten(nested), self._sources
        if are_pairs := sum(map(is_data, branches)) > 1:
            trial = PipelineRewriter(FaultRelay(), self._seed)
            trial._sources.outer = sources.outer
            tried = list(map(trial.build, branches))
            if any(stream.shifted or stream.batched for stream in tried):
                return self.as_built(dataset)
            self.fragile_zip |= any(stream.fallible for stream in tried)
        streams, start, was_paired = [], sources.next_position, sources.is_paired
        for branch in branches:
            sources.next_position, sources.is_paired = start, was_paired or are_pairs
            streams.append(self.build(branch))
        stream = zip_streams(streams, nested)
        sources.next_position, sources.is_paired = start + (stream.total or 0), was_paired
        if batch is None:
            return stream
        batches = self._batched(_shared(stream, self._share), batch, self._share)
        return map_sides(batches, functions, nested)

    def _merge(self, dataset: Dataset, step: PipelineOp) -> KeyedDataset:
        streams = list(map(self.build, step.inputs))
        if len({stream.batched for stream in streams}) > 1:
            return self.as_built(dataset)
        return merge_streams(streams, step.rebuild, dataset.element_spec)


def _chained(datasets: Dataset) -> Dataset:
    return datasets.flat_map(lambda each: each)


def _shared(stream: KeyedDataset, share: WorkerShard | None) -> KeyedDataset:
    return stream.then(lambda each: each.shard(share.workers, share.worker)) if share else stream
