"""Rebuilds a user's pipeline with guards, so that it loses only its bad samples."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import TypeAlias

import tensorflow as tf

from tfrobust.faults import FaultPolicy, UsageError
from tfrobust.guards import tf_private
from tfrobust.guards.batch_guard import BATCH_NOTES, stream_of
from tfrobust.guards.batching import batch_stream
from tfrobust.guards.graph_guard import guard_functions, is_infallible, is_stateful
from tfrobust.guards.guarded_map import GUARD_NOTES, apply_guard
from tfrobust.guards.inspection import files_in, kinds_in, last_step, steps_of
from tfrobust.guards.joins import ZIP_ADVICE, common_batch, concatenate_streams, zip_streams
from tfrobust.guards.keys import count_names
from tfrobust.guards.ledger import Ledger
from tfrobust.guards.records import RecordFiles, without_missing_files
from tfrobust.guards.stream import Share, Stream, is_full, length_of, unbox
from tfrobust.guards.tf_private import Node

Dataset: TypeAlias = tf.data.Dataset

_SAFE_KINDS = frozenset(
    [
        "memory",
        "map",
        "shuffle",
        "repeat",
        "take",
        "skip",
        "shard",
        "batch",
        "cache",
        "prefetch",
        "options",
        "zip",
    ]
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Rescued:
    """A rebuilt pipeline.

    Attributes:
        batches: `(keys, batch)` pairs. `keys` is a matrix of one row for each sample if `keyed`.
        keyed: Whether the samples of a batch are known.
        length: The number of batches if nothing fails, where it is known.
        total: The number of distinct samples, where it is known.
        ledgers: Where the pipeline reports; the first is its own.
        divided: Whether the batches hold only the `Share` that was asked for.
        unguarded: The steps that could not be rewritten, whose errors reach the reader.
        fragile_zip: Whether such an error may put zipped data sets out of step.
        record_files: The TFRecord files that it may read.
    """

    batches: Dataset
    keyed: bool
    length: int | None
    total: int | None
    ledgers: list[Ledger]
    divided: bool
    unguarded: list[str]
    fragile_zip: bool
    record_files: list[RecordFiles]


def needs_rescue(dataset: Dataset) -> bool:
    """Returns whether a sample of `dataset` can fail, or has a file to be named by."""
    return _can_fail(dataset) or bool(files_in(dataset))


def _can_fail(dataset: Dataset) -> bool:
    for step, kind in steps_of(dataset):
        function = last_step(step).function
        if kind not in _SAFE_KINDS or (function is not None and not is_infallible(function)):
            return True
    return False


@tf.autograph.experimental.do_not_convert
def rescue(dataset: Dataset, *, seed: int | None = None, share: Share | None = None) -> Rescued:
    """Returns `dataset` rebuilt with guards. On clean data it gives the same batches.

    Args:
        dataset: A pipeline that ends in batches.
        seed: Given to the shuffles that have none, so that their order can be had again.
        share: The part of each batch to read, on one worker of several.
    """
    builder = _Builder(seed, share)
    stream = builder.build(dataset)
    options = tf.data.Options().merge(dataset.options())
    # Fusing a guard into `batch` would bring back the loss of whole batches.
    options.experimental_optimization.map_and_batch_fusion = False
    options.experimental_warm_start = False
    length = length_of(dataset) if not builder.divided else None
    return Rescued(
        batches=stream.keyed_values(builder.ledger).with_options(options),
        keyed=stream.batched,
        length=length or length_of(stream.outline),
        total=stream.total,
        ledgers=[builder.ledger, *builder.buried],
        divided=builder.divided,
        unguarded=builder.unguarded,
        fragile_zip=builder.fragile_zip,
        record_files=builder.record_files,
    )


class _Builder:
    """Walks a pipeline from its end, with one method for each kind of step."""

    def __init__(self, seed: int | None, share: Share | None) -> None:
        self.ledger = Ledger(FaultPolicy())
        self.buried: list[Ledger] = []
        self.unguarded: list[str] = []
        self.record_files: list[RecordFiles] = []
        self.fragile_zip = False
        self.divided = False
        self._seed = seed
        self._share = share

    def build(self, dataset: Dataset, share: Share | None = None) -> Stream:
        """Returns the stream of `dataset`, or of every `share.count`-th of its elements."""
        if (note := GUARD_NOTES.get(dataset)) is not None:
            self.ledger.logs += note.ledger.logs
            return apply_guard(self.build(note.source, share), note.function, self.ledger)
        node = last_step(dataset)
        # These keep each element in its place, so a worker need not decode the others' samples.
        if node.kind == "map":
            return self._map(node, share)
        if node.kind in ("options", "ignore_errors"):
            return self.build(node.inputs[0], share)
        if node.kind == "prefetch":
            return self.build(node.inputs[0], share).then(node.rebuild)
        steps: dict[str, Callable[[Dataset, Node], Stream]] = {
            "memory": lambda dataset, _: Stream.of(dataset, fallible=False),
            "loader": self._loader,
            "tfrecord": self._tfrecord,
            "shuffle": self._shuffle,
            "repeat": self._repeat,
            "filter": self._filter,
            "batch": self._batch,
            "flat_map": self._flat_map,
            "regroup": self._regroup,
            "zip": self._zip,
            "concatenate": self._concatenate,
            **dict.fromkeys(("take", "skip", "shard", "cache"), self._select),
        }
        stream = steps.get(node.kind, self._opaque)(dataset, node)
        if share is None:
            return stream
        return stream.then(lambda elements: elements.shard(share.count, share.index))

    def _loader(self, dataset: Dataset, _node: Node) -> Stream:
        note = BATCH_NOTES[dataset]
        self.ledger.logs += note.ledger.logs
        self.divided |= self._share is not None
        return stream_of(note, self.ledger, self._share)

    def _opaque(self, dataset: Dataset, _node: Node | None = None) -> Stream:
        """Reads `dataset` as it was built."""
        steps = list(steps_of(dataset))
        self.buried += [GUARD_NOTES[step].ledger for step, kind in steps if kind == "guard"]
        self.buried += [BATCH_NOTES[step].ledger for step, kind in steps if kind == "loader"]
        for step, kind in steps:
            if kind == "zip":
                self._check_unguarded_zip(step)
        if len(steps) > 1:
            self.unguarded.append(type(dataset).__name__.strip("_"))
        return Stream.of(dataset, fallible=True)

    def _check_unguarded_zip(self, dataset: Dataset) -> None:
        branches = [kinds_in(branch) for branch in tf_private.parents(dataset)]
        if sum(kinds != {"opaque"} for kinds in branches) < 2:
            return  # `enumerate` zips with a counter.
        if any(kinds & {"guard", "loader", "ignore_errors"} for kinds in branches):
            raise UsageError(f"One side of a zip drops its bad samples alone. {ZIP_ADVICE}")
        self.fragile_zip |= any(map(_can_fail, tf_private.parents(dataset)))

    def _map(self, node: Node, share: Share | None) -> Stream:
        """Guards a run of maps as one, since each guard has a cost."""
        assert node.function is not None
        functions, source = [node.function], node.inputs[0]
        while (earlier := last_step(source)).kind == "map":
            assert earlier.function is not None
            if count_names(source.element_spec) or is_stateful(earlier.function):
                break
            if is_stateful(node.function) and earlier.function.parallel_calls is not None:
                break
            functions.insert(0, earlier.function)
            source = earlier.inputs[0]
        return guard_functions(self.build(source, share).named_by_values(), functions, self.ledger)

    def _select(self, _dataset: Dataset, node: Node) -> Stream:
        return self.build(node.inputs[0]).then(node.rebuild)

    def _repeat(self, _dataset: Dataset, node: Node) -> Stream:
        return dataclasses.replace(self.build(node.inputs[0]), repeated=True).then(node.rebuild)

    def _shuffle(self, dataset: Dataset, node: Node) -> Stream:
        settings = node.settings
        if not (settings["seeded"] or settings["reshuffles"]):
            # Its one order was drawn inside TensorFlow, and a split may rest on it.
            if kinds_in(dataset) <= {"memory", "shuffle", "take", "skip"}:
                return Stream.of(dataset, fallible=False)
            return self._opaque(dataset)
        stream = self.build(node.inputs[0])
        if settings["seeded"] or self._seed is None:
            return dataclasses.replace(stream, elements=node.rebuild(stream.elements))
        # Two branches of a zip that shuffle without a seed are not paired to begin with.
        seeds = (self._seed, 1 + len(list(steps_of(dataset))))
        return dataclasses.replace(stream, elements=settings["reseed"](stream.elements, seeds))

    def _filter(self, dataset: Dataset, node: Node) -> Stream:
        stream, predicate = self.build(node.inputs[0]), node.function
        assert predicate is not None

        def keeps(_key: tf.Tensor, findings: tf.Tensor, boxed: tf.Tensor) -> tf.Tensor:
            return tf.cond(
                is_full(boxed),
                lambda: predicate(unbox(boxed, stream.spec)),
                lambda: tf.constant(True),
            )

        return dataclasses.replace(
            stream,
            elements=stream.elements.filter(keeps),
            outline=dataset,
            fallible=stream.fallible or not is_infallible(predicate),
            shifted=stream.shifted or stream.guarded,
        )

    def _batch(self, _dataset: Dataset, node: Node) -> Stream:
        source = node.inputs[0]
        share = None if kinds_in(source) & {"batch", "loader"} else self._share
        return self._batched(self.build(source, share), node, share)

    def _batched(self, stream: Stream, node: Node, share: Share | None) -> Stream:
        settings = dict(node.settings)
        if share is not None:
            self.divided = True
            settings["size"] = -(-settings["size"] // share.count)
        return batch_stream(stream, self.ledger, **settings)

    def _flat_map(self, dataset: Dataset, node: Node) -> Stream:
        assert node.function is not None
        source = node.inputs[0]
        if tf_private.describe(source).kind == "memory" and not count_names(source.element_spec):
            return Stream.of(dataset, fallible=True)  # `from_generator` is built this way.
        if source.element_spec == tf.TensorSpec((), tf.string):
            self.record_files.append(RecordFiles(files_in(source), node.function))
        inner = guard_functions(self.build(source).named_by_values(), [node.function], self.ledger)
        return self._rekeyed(dataset, node, inner)

    def _regroup(self, dataset: Dataset, node: Node) -> Stream:
        return self._rekeyed(dataset, node, self.build(node.inputs[0]))

    def _rekeyed(self, dataset: Dataset, node: Node, stream: Stream) -> Stream:
        """Applies a step that cannot carry keys, and gives its results new ones."""
        values = node.rebuild(stream.values(self.ledger))
        stream = Stream.of(values, fallible=True)
        return dataclasses.replace(stream, outline=dataset, shifted=True)

    def _tfrecord(self, _dataset: Dataset, node: Node) -> Stream:
        names = node.inputs[0]
        self.record_files.append(RecordFiles(files_in(names), node.rebuild))
        present = without_missing_files(
            self.build(names).values(self.ledger), files_in(names), self.ledger
        )
        return dataclasses.replace(Stream.of(node.rebuild(present), fallible=True), shifted=True)

    def _zip(self, dataset: Dataset, node: Node) -> Stream:
        branches, batch = common_batch(node.inputs)
        trial = _Builder(self._seed, None)
        streams = [trial.build(branch) for branch in tf.nest.flatten(branches)]
        counter = [kinds_in(branch) == {"opaque"} for branch in tf.nest.flatten(branches)]
        pairs = counter.count(False) > 1
        if pairs and any(stream.shifted or stream.batched for stream in streams):
            return self._opaque(dataset)
        self.fragile_zip |= pairs and any(stream.fallible for stream in streams)
        stream = zip_streams(tf.nest.map_structure(self.build, branches))
        if batch is None:
            return stream
        if (share := self._share) is not None:
            stream = stream.then(lambda elements: elements.shard(share.count, share.index))
        return self._batched(stream, batch, share)

    def _concatenate(self, dataset: Dataset, node: Node) -> Stream:
        first, second = (self.build(part) for part in node.inputs)
        if first.batched != second.batched:
            return self._opaque(dataset)
        return concatenate_streams(first, second, dataset.element_spec)
