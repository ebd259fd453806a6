"""A try/except around a graph function, inside tf.data.

Elements are mapped in chunks. Each chunk is a small data set of its own, with `ignore_errors`. If
results are missing, Python runs those elements again, to read their errors. Since `ignore_errors`
covers only this function, an error from an earlier operation still reaches the reader, and a source
that always fails cannot cause a hang.
"""

from __future__ import annotations

import math
import os
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np
import tensorflow as tf

from tfrobust.core.guards import native_log, tf_private
from tfrobust.core.guards.fault_relay import PendingFault
from tfrobust.core.guards.tf_private import Traced, inline_cond, inline_map
from tfrobust.core.guards.tfdata import functions as graphs
from tfrobust.core.guards.tfdata.batching import shape_fault
from tfrobust.core.guards.tfdata.keyed_dataset import (
    KeyedDataset,
    blank,
    box,
    can_be_bare,
    fixed_rows,
    flatten,
    is_full,
    take_rows,
    unbox,
)
from tfrobust.core.guards.tfdata.retry import Retry
from tfrobust.core.liveness import watch
from tfrobust.faults import SampleId

Dataset: TypeAlias = tf.data.Dataset

_CHUNK_BYTES = 2**22
_LONGEST_CHUNK = 128
_MOST_FILES_IN_A_CHUNK = 16  # With more, slow loading would not overlap training.
_USUAL_SIDE = 256


def guard_functions(keyed: KeyedDataset, functions: Sequence[Traced]) -> KeyedDataset:
    """Maps `functions` over `keyed`, in order. An element that raises is marked as failed."""
    spec = functions[-1].output_spec
    if all(map(graphs.is_infallible, functions)) and not keyed.guarded:

        def apply(key: tf.Tensor, value: Any) -> tuple[tf.Tensor, Any]:
            return key, _run(functions, value)

        if calls := functions[-1].parallel_calls:
            return keyed.replace(elements=keyed.elements.map(apply, calls, True), spec=spec)
        return keyed.replace(elements=_mapped(keyed.elements, apply, functions), spec=spec)
    if any(map(graphs.reads_files, functions)):
        keyed = keyed.named_by_values()
    if not keyed.guarded and (keyed.batched or keyed.fallible or not can_be_bare(keyed.spec)):
        keyed = keyed.boxed()
    guard = _Guard(keyed, functions)
    length = 1 if guard.reports_reads or keyed.batched else _chunk_length(keyed, functions)
    attempts = inline_map(keyed.stacked(length), guard.attempts)
    if threads := _threads(functions, length):
        results = attempts.interleave(lambda each: each, threads, 1, threads, deterministic=True)
    else:
        results = attempts.flat_map(lambda each: each)
    keyed = keyed.replace(
        elements=results.unbatch(),
        chunks=results,
        spec=spec,
        guarded=True,
        bare=guard.gives_bare,
    )
    if size := guard.whole_size:  # Refill the batches that have lost rows.
        keyed = keyed.good_samples()
        return keyed.replace(elements=keyed.elements.rebatch(size, drop_remainder=True))
    return keyed


def _chunk_length(keyed: KeyedDataset, functions: Sequence[Traced]) -> int:
    """Returns the elements in a chunk. A data set for each small one would be slow."""
    size = 0
    for part in flatten([keyed.spec, functions[-1].output_spec]):
        sides = [None, None, 3] if part.shape.rank is None else part.shape
        size += math.prod(side or _USUAL_SIDE for side in sides) * part.dtype.size
    most = _MOST_FILES_IN_A_CHUNK if any(map(graphs.reads_files, functions)) else _LONGEST_CHUNK
    return min(max(_CHUNK_BYTES // max(size, 1), 1), most)


def _threads(functions: Sequence[Traced], length: int) -> int | None:
    """Returns how many chunks to map in parallel, or `None` to map on the reader's thread."""
    stateful = list(filter(graphs.is_stateful, functions))
    if any(not each.parallel_calls or tf_private.ops_are_deterministic() for each in stateful):
        return None
    if calls := max(each.parallel_calls or 0 for each in functions):
        return calls
    return None if length == _LONGEST_CHUNK else os.cpu_count() or 1


def _mapped(dataset: Dataset, function: Any, calling: Sequence[Traced]) -> Dataset:
    if all(map(graphs.can_run_inline, calling)):
        return inline_map(dataset, function)
    return dataset.map(tf.autograph.experimental.do_not_convert(function))


def _run(functions: Sequence[Traced], value: Any) -> Any:
    for function in functions:
        value = function(value)
    return value


class _Guard:
    """Runs the functions on each element in the graph, and again from Python if that fails.

    `attempts` and `_first_attempt` are traced.
    """

    def __init__(self, keyed: KeyedDataset, functions: Sequence[Traced]) -> None:
        # TensorFlow keeps a callback for ever, so this must not refer to `keyed` and its data.
        self._spec, self._key_shape = keyed.spec, keyed.key_shape
        self._functions, self._is_batched = functions, keyed.batched
        self._output_spec, self._takes_bare = (
            functions[-1].output_spec,
            keyed.bare or not keyed.guarded,
        )
        self.gives_bare = not keyed.batched and can_be_bare(self._output_spec)
        # The batch size, if `drop_remainder` has fixed it and the functions do not change it.
        keys = keyed.elements.element_spec[0]
        self.whole_size = (
            fixed_rows([keys, keyed.spec, self._output_spec]) if keyed.batched else None
        )
        # Inside `interleave`, a function may have captured parts of the outer element.
        captured = (each for function in functions for each in function.function.captured_inputs)
        self._outer = list(filter(tf.is_symbolic_tensor, captured))
        self._relay, self._sample_keys = keyed.relay, keyed.sample_keys
        reads = keyed.named and not keyed.has_records and any(map(graphs.reads_files, functions))
        self.reports_reads = watch.supervised() and reads and not keyed.batched
        # Finding a cause is slow, so it is kept for the files that fail again in each epoch.
        self._known: dict[SampleId, PendingFault] = {}
        self._has_stable_ids = keyed.stable
        self._tokens: dict[SampleId, list[int]] = {}

    def attempts(self, keys: tf.Tensor, *rest: Any) -> Dataset:
        """Maps one chunk. Returns a data set whose one element has its keys, notes and results."""
        count, values = tf.shape(keys, tf.int64)[0], rest[-1]
        notes = rest[0] if len(rest) > 1 else tf.fill([count], "")
        rows, given = tf.range(count), values
        if len(rest) > 1 and self._takes_bare:
            rows = tf.where(notes == "")[:, 0]
            given = take_rows(values, rows)
        chunk = Dataset.from_tensor_slices((rows, given, *[keys] * self.reports_reads))
        passed = _mapped(chunk, self._first_attempt, self._functions).ignore_errors()
        # An extra, blank result comes last. It is used for the rows that fail.
        last = Dataset.from_tensors((count, blank(self._output_spec, is_bare=self.gives_bare)))

        def finish(found: tf.Tensor, results: Any) -> tuple[Any, ...]:
            flat = tf.nest.flatten(results)

            def retried() -> tuple[Any, ...]:
                inputs = [keys, notes, found, *tf.nest.flatten(values), *flat, *self._outer]
                types = [tf.int64, tf.string, *(each.dtype for each in flat)]
                return tuple(
                    tf.py_function(self._relay.callback(self._retry_missing), inputs, types)
                )

            def whole() -> tuple[Any, ...]:
                return keys, notes, *take_rows(flat, tf.range(count))

            made = inline_cond(tf.size(found, tf.int64) > count, whole, retried)
            shapes = [[None] * (1 + self._is_batched) + self._key_shape, [None]]
            shapes += [[None, *each.shape[1:]] for each in flat]
            made = list(map(tf.ensure_shape, made, shapes))
            return *made[:2], tf.nest.pack_sequence_as(results, made[2:])

        return inline_map(passed.concatenate(last).batch(count + 1), finish)

    def _first_attempt(
        self, row: tf.Tensor, given: Any, key: tf.Tensor | None = None
    ) -> tuple[Any, ...]:
        # This raises for a box that is empty already.
        value = given if self._takes_bare else unbox(given, self._spec)
        if key is None:
            return row, self._packed(_run(self._functions, value))
        begin, end = map(self._relay.callback, (self._begin_read, self._end_read))
        with tf_private.strictly_after([tf.numpy_function(begin, [key], tf.bool).op]):
            result = self._packed(_run(self._functions, value))
        with tf.control_dependencies(tf.nest.flatten(result)):
            tf.numpy_function(end, [key], tf.bool)
        return row, result

    def _packed(self, result: Any) -> Any:
        if not self.gives_bare:
            return box(result)
        return tf.nest.map_structure(
            lambda leaf, spec: tf.ensure_shape(leaf, spec.shape), result, self._output_spec
        )

    def _begin_read(self, key: np.ndarray) -> bool:
        sample = self._sample_keys.sample(key.tolist())
        self._tokens.setdefault(sample, []).append(watch.begin_read(sample.files))
        return True

    def _end_read(self, key: np.ndarray) -> bool:
        for token in self._tokens.pop(self._sample_keys.sample(key.tolist()), ()):
            watch.end_read(token)
        return True

    def _retry_missing(self, *tensors: tf.Tensor) -> tuple[Any, ...]:
        """Runs each row without a result again. Returns the keys, notes and flat results."""
        keys, notes, found = (each.numpy() for each in tensors[:3])
        rest = iter(tensors[3:])
        values = _next_value(rest, self._spec if self._takes_bare else 0)
        results = tf.nest.flatten(_next_value(rest, self._output_spec if self.gives_bare else 0))
        outer = dict(zip(map(id, self._outer), rest, strict=True))
        retry = Retry(self._functions, outer, self._relay, self._sample_keys, self.reports_reads)
        with tf.device("CPU"):
            made = dict(
                zip(found.tolist(), zip(*map(tf.unstack, results), strict=True), strict=True)
            )
            for row in range(len(notes)):
                if row in made or (notes[row] and not self._is_batched):
                    continue
                given = take_rows(values, row)
                if not (self._takes_bare or is_full(given)):
                    continue
                value = given if self._takes_bare else unbox(given, self._spec)
                if self._is_batched:
                    kept, faults, result = retry.batch(
                        keys[row], value, self._spec, self.whole_size
                    )
                    if kept:  # See `can_be_bare`.
                        keys = self._sample_keys.without(keys[row], kept, [0] * keys.shape[1])[0][
                            None
                        ]
                else:
                    faults, result = self._second_attempt(retry, keys[row], value)
                notes[row] += self._relay.note(*faults)
                if result is not None:
                    made[row] = tuple(tf.nest.flatten(self._packed(result)))
            rows = [made.get(row, made[len(notes)]) for row in range(len(notes))]
            return keys, notes, *map(tf.stack, zip(*rows, strict=True))

    def _second_attempt(
        self, retry: Retry, key: np.ndarray, value: Any
    ) -> tuple[list[PendingFault], Any]:
        if self.reports_reads:
            self._end_read(key)
        sample = self._sample_keys.sample(key.tolist())
        result = self._known.get(sample) or retry.sample(key, value)
        if self.gives_bare and not isinstance(result, PendingFault):
            result = shape_fault(sample, result, self._output_spec) or result
        if not isinstance(result, PendingFault):
            return [], result
        if result.error is not None:
            native_log.handled(result.error)
        if sample.path or self._has_stable_ids:
            self._known[sample] = result
        return [result], None


def _next_value(tensors: Iterator[tf.Tensor], nesting: Any) -> Any:
    return tf.nest.pack_sequence_as(nesting, [next(tensors) for _ in tf.nest.flatten(nesting)])
