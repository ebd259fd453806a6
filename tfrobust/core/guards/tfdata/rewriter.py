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
from tfrobust.core.guards.tfdata.batching import batch_keyed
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
from tfrobust.core.guards.tfdata.joins import common_batch, map_sides, merge_keyed, zip_keyed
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
def standalone_guard(
    dataset: Dataset, function: Traced | PythonFunction, relay: FaultRelay
) -> Dataset:
    """Returns `dataset` mapped with a guard, and with the guards of earlier operations."""
    rewriter = PipelineRewriter(relay)
    keyed = rewriter.build(dataset)
    relay.account.total = keyed.total
    relay.outages.watch(files_in(dataset))
    return _guarded(keyed.replace(zips=ZipWatch(relay)), function).boxed().values().elements


@tf.autograph.experimental.do_not_convert
def for_probing(dataset: Dataset) -> Dataset:
    """Returns a copy of `dataset` that can be read without advancing the original's shuffles."""
    if "shuffle" not in kinds_in(dataset):
        return dataset
    return PipelineRewriter(FaultRelay()).build(dataset).values().elements


def _guarded(keyed: KeyedDataset, function: Traced | PythonFunction) -> KeyedDataset:
    if isinstance(function, PythonFunction):
        return guard_python(keyed, function)
    return guard_functions(keyed, [function])


class PipelineRewriter:
    """Rebuilds a pipeline from its end backwards, with one method for each kind of operation.

    Args:
        relay: Where the rebuilt operations report faults.
        seed: Given to the shuffles that have none, so that a resume can repeat their order.
        share: The part of each batch that this worker of a cluster reads.

    Attributes:
        relays: `relay`, and those of any `guarded_map` that could not be rebuilt.
        divided: Whether the batches hold only `share`.
        unguarded: The names of the operations that could not be rebuilt, whose errors reach the
            reader.
        has_unguarded_zip: Whether such an error may put the sides of a `zip` out of step.
        shuffles: The rebuilt shuffles that draw a new order for each pass.
        repeat_position: Lets a resume jump into the endless `repeat`, if that is possible.
    """

    def __init__(
        self, relay: FaultRelay, seed: int | None = None, share: WorkerShard | None = None
    ) -> None:
        self.relays = [relay]
        self.unguarded: list[str] = []
        self.shuffles: list[Dataset] = []
        self.repeat_position: RepeatPosition | None = None
        self.has_unguarded_zip = self.divided = False
        self._relay, self._seed, self._share = relay, seed, share
        self._sources = Sources(relay)
        self._endless: Dataset | None = None

    @tf.autograph.experimental.do_not_convert
    def batches(self, dataset: Dataset) -> KeyedDataset:
        """Rebuilds a whole pipeline as `(keys, batch)` pairs. On clean data no batch changes."""
        if self._seed is not None and not why_read_again(dataset):
            self._endless = last_repeat(dataset)
        keyed = self.build(dataset).good_samples()
        options = tf.data.Options().merge(dataset.options())
        # Either would move our small maps to other threads, which makes them ten times slower.
        options.experimental_optimization.map_and_batch_fusion = False
        options.experimental_optimization.map_parallelization = False
        options.experimental_warm_start = False
        outline = dataset if length_of(dataset) and not self.divided else keyed.outline
        return keyed.replace(elements=keyed.elements.with_options(options), outline=outline)

    def build(self, dataset: Dataset, share: WorkerShard | None = None) -> KeyedDataset:
        """Rebuilds `dataset`, or only one worker's `share` of its elements."""
        op = describe(dataset)
        # These keep each element in its place, so a worker need not decode the others' samples.
        if op.kind == "guard":
            self._relay.logs += op.settings["relay"].logs
            return _guarded(self.build(op.inputs[0], share), op.settings["function"])
        if op.kind == "map":
            return self._map(op, share)
        if op.kind in ("options", "ignore_errors", "prefetch"):
            return self.build(op.inputs[0], share).then(op.rebuild)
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
        return _shared(methods.get(op.kind, self.as_built)(dataset, op), share)

    def as_built(self, dataset: Dataset, _op: PipelineOp | None = None) -> KeyedDataset:
        """Uses `dataset` as the user built it, with no guards, and keys it by position."""
        self.relays += settings_in(dataset, "relay")
        for each, op in steps_of(dataset):
            if op.kind == "zip":
                self._check_unguarded_zip(each)
        if parents(dataset):
            self.unguarded.append(type(dataset).__name__.strip("_"))
        drops = bool(kinds_in(dataset) & _DROPPING)
        return self._sources.counted(dataset, fallible=True, shifted=drops)

    def _loader(self, _dataset: Dataset, op: PipelineOp) -> KeyedDataset:
        self._relay.logs += op.settings["relay"].logs
        self.divided |= self._share is not None
        return self._sources.loader(op.settings["loader"], self._share or WorkerShard())

    def _check_unguarded_zip(self, dataset: Dataset) -> None:
        if sum(map(is_data, parents(dataset))) < 2:
            return
        if kinds_in(dataset) & (_DROPPING - {"guard"}):  # A guard refuses when a sample fails.
            raise UsageError(f"One side of a zip drops its bad samples alone. {ZIP_ADVICE}")
        self.has_unguarded_zip |= can_fail(dataset)

    def _map(self, op: PipelineOp, share: WorkerShard | None) -> KeyedDataset:
        """Puts one guard around several maps in a row, since each guard takes time."""
        assert op.function is not None
        functions, source = [op.function], op.inputs[0]
        while (earlier := describe(source)).kind == "map" and not is_stateful(op.function):
            assert earlier.function is not None
            if could_name_files(source.element_spec) or is_stateful(earlier.function):
                break
            functions.insert(0, earlier.function)
            source = earlier.inputs[0]
        return guard_functions(self.build(source, share), functions)

    def _select(self, _dataset: Dataset, op: PipelineOp) -> KeyedDataset:
        keyed = self.build(op.inputs[0])
        for removal in keyed.removals:
            removal.is_cut = True
        return keyed.then(op.rebuild)

    def _cache(self, dataset: Dataset, op: PipelineOp) -> KeyedDataset:
        earlier = len(self.shuffles)
        keyed = self.build(op.inputs[0])
        del self.shuffles[earlier:]
        is_in_memory = op.kind == "cache"
        # Files hold the values alone, so that a cache which `Model.fit` has filled can be read.
        keyed = keyed if is_in_memory else keyed.values()
        for removal in keyed.removals:
            removal.is_cached = True
        if is_in_memory:
            return keyed.then(op.rebuild)
        count_missing(keyed, op.settings["prefix"])
        self._sources.next_position = 0
        cached = self._from_values(keyed, op)
        return cached.replace(
            outline=dataset, stable=True, total=None if keyed.batched else keyed.total
        )

    def _from_values(self, values: KeyedDataset, op: PipelineOp) -> KeyedDataset:
        """Applies an operation to values without keys, and keys its results by position."""
        keyed = self._sources.counted(op.rebuild(values.elements), fallible=True, shifted=True)
        return keyed.replace(removals=values.removals)

    def _repeat(self, dataset: Dataset, op: PipelineOp) -> KeyedDataset:
        keyed = self.build(op.inputs[0]).replace(repeated=True)
        repeated = keyed.then(op.rebuild)
        if keyed.total == 1 and not (keyed.named or keyed.batched):
            # One element is repeated, and later operations make the samples, perhaps at random.
            return self._sources.counted_anew(repeated)
        if dataset is not self._endless:
            return repeated
        self.repeat_position = RepeatPosition()
        return repeated.replace(elements=self.repeat_position.repeated(keyed))

    def _shuffle(self, dataset: Dataset, op: PipelineOp) -> KeyedDataset:
        settings = op.settings
        if settings["is_frozen"] and kinds_in(dataset) <= {"memory", "shuffle", "take", "skip"}:
            return self._sources.counted(
                dataset, stable=True
            )  # Reading its seeds would copy the data.
        keyed = self.build(op.inputs[0])
        if settings["seeded"] or settings["is_frozen"] or self._seed is None:
            shuffled = op.rebuild(keyed.elements)
        else:  # Each gets another seed, as unseeded shuffles in a zip have different orders.
            seeds = (self._seed, 1 + len(list(steps_of(dataset))))
            shuffled = settings["reseed"](keyed.elements, seeds)
        if self._sources.outer is None:
            self.shuffles.append(shuffled)
        return keyed.replace(elements=shuffled)

    def _filter(self, dataset: Dataset, op: PipelineOp) -> KeyedDataset:
        keyed, predicate = self.build(op.inputs[0]), op.function
        assert predicate is not None

        def keeps(_key: tf.Tensor, *rest: Any) -> tf.Tensor:
            if not keyed.guarded:
                return predicate(rest[0])
            if keyed.bare:
                return tf.cond(rest[0] == "", lambda: predicate(rest[1]), lambda: tf.constant(True))
            return tf.cond(
                is_full(rest[1]),
                lambda: predicate(unbox(rest[1], keyed.spec)),
                lambda: tf.constant(True),
            )

        return keyed.replace(
            elements=getattr(keyed.elements, op.settings["method"])(keeps),
            outline=dataset,
            fallible=keyed.fallible or not is_infallible(predicate),
            shifted=keyed.shifted or keyed.guarded,
        )

    def _batch(self, _dataset: Dataset, op: PipelineOp) -> KeyedDataset:
        source = op.inputs[0]
        is_first = not (self._sources.outer or kinds_in(source) & _BATCHING)
        share = self._share if is_first else None
        return self._batched(self.build(source, share), op, share)

    def _batched(
        self, keyed: KeyedDataset, op: PipelineOp, share: WorkerShard | None
    ) -> KeyedDataset:
        settings = dict(op.settings)
        if share is not None:
            self.divided = True
            settings["size"] = -(-settings["size"] // share.workers)
        return batch_keyed(keyed, **settings)

    def _undivided(self, dataset: Dataset) -> KeyedDataset:
        """Rebuilds `dataset` without sharding it, since its batches will be split up again."""
        share, self._share = self._share, None
        keyed = self.build(dataset)
        self._share = share
        return keyed

    def _flat_map(self, dataset: Dataset, op: PipelineOp) -> KeyedDataset:
        assert op.function is not None
        source = op.inputs[0]
        if build := regrouping.python_source(op):
            return self._expand(dataset, self._undivided(source), build, op.rebuild)
        if describe(source).kind == "memory" and not could_name_files(source.element_spec):
            return self._sources.counted(dataset, fallible=True)  # As `from_generator` is built.
        datasets = guard_functions(self._undivided(source), [op.function])
        return self._expand(dataset, datasets, lambda each: each, op.rebuild)

    def _expand(
        self, dataset: Dataset, outer: KeyedDataset, build: Callable[[Any], Dataset], join: Rebuild
    ) -> KeyedDataset:
        """Returns the elements of the data sets that `build` makes of each in `outer`."""

        def parts_of(key: tf.Tensor, value: Any) -> KeyedDataset:
            with self._sources.within(outer, key):
                return self.build(build(value))

        parts = regrouping.expanded(outer, parts_of)
        keyed = parts.replace(elements=join(parts.elements), outline=dataset)
        if parts.named or parts.batched or self._sources.outer:
            return keyed
        return self._sources.counted_anew(keyed)

    def _unbatch(self, dataset: Dataset, op: PipelineOp) -> KeyedDataset:
        keyed = self._undivided(op.inputs[0])
        if not keyed.batched:
            return self._expand(dataset, keyed, Dataset.from_tensor_slices, _chained)
        keyed = regrouping.key_for_each_row(keyed)
        rows = keyed.elements.unbatch()
        return keyed.replace(
            elements=rows, spec=dataset.element_spec, outline=dataset, batch_size=None
        )

    def _rebatch(self, dataset: Dataset, op: PipelineOp) -> KeyedDataset:
        keyed = self._undivided(op.inputs[0])
        if not keyed.batched:
            return self._from_values(keyed.values(), op)
        keyed = regrouping.key_for_each_row(keyed)
        size, batches = op.settings["largest"], op.rebuild(keyed.elements)
        return keyed.replace(
            elements=batches, spec=dataset.element_spec, outline=dataset, batch_size=size
        )

    def _group_by_window(self, dataset: Dataset, op: PipelineOp) -> KeyedDataset:
        if not regrouping.only_batches(op) or kinds_in(op.inputs[0]) & _BATCHING:
            return self.as_built(dataset)
        return regrouping.bucketed(self.build(op.inputs[0]), op).replace(outline=dataset)

    def _window(self, dataset: Dataset, op: PipelineOp) -> KeyedDataset:
        values = self._undivided(op.inputs[0]).values()
        self._sources.next_position = 0
        return self._from_values(values, op).replace(outline=dataset)

    def _zip(self, dataset: Dataset, op: PipelineOp) -> KeyedDataset:
        nested, batch, functions = common_batch(op.inputs)
        branches, sources = tf.nest.flatten(nested), self._sources
        if are_pairs := sum(map(is_data, branches)) > 1:
            trial = PipelineRewriter(FaultRelay(), self._seed)
            trial._sources.outer = sources.outer
            tried = list(map(trial.build, branches))
            if any(keyed.shifted or keyed.batched for keyed in tried):
                return self.as_built(dataset)
            self.has_unguarded_zip |= any(keyed.fallible for keyed in tried)
        keyed_inputs, start, was_paired = [], sources.next_position, sources.is_paired
        for branch in branches:
            sources.next_position, sources.is_paired = start, was_paired or are_pairs
            keyed_inputs.append(self.build(branch))
        keyed = zip_keyed(keyed_inputs, nested)
        sources.next_position, sources.is_paired = start + (keyed.total or 0), was_paired
        if batch is None:
            return keyed
        batches = self._batched(_shared(keyed, self._share), batch, self._share)
        return map_sides(batches, functions, nested)

    def _merge(self, dataset: Dataset, op: PipelineOp) -> KeyedDataset:
        keyed_inputs = list(map(self.build, op.inputs))
        if len({keyed.batched for keyed in keyed_inputs}) > 1:
            return self.as_built(dataset)
        return merge_keyed(keyed_inputs, op.rebuild, dataset.element_spec)


def _chained(datasets: Dataset) -> Dataset:
    return datasets.flat_map(lambda each: each)


def _shared(keyed: KeyedDataset, share: WorkerShard | None) -> KeyedDataset:
    return keyed.then(lambda each: each.shard(share.workers, share.worker)) if share else keyed
