"""A try/except around a graph function, inside tf.data.

Each stretch of elements is mapped in a data set of its own, with `ignore_errors`. Only if some are
missing from the result is Python called, which tries those again where the error can be read.
`ignore_errors` so covers this function alone: an error from an earlier step still reaches the
reader, and cannot hang it.
"""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
import tensorflow as tf

from tfrobust.faults import Fault, FaultError, SampleId, files_of
from tfrobust.guards import tf_private
from tfrobust.guards.blame import input_fault
from tfrobust.guards.causes import cause_of, is_bug
from tfrobust.guards.ledger import Finding
from tfrobust.guards.tf_private import Traced, inline_cond, inline_map
from tfrobust.guards.tfdata import functions as graphs
from tfrobust.guards.tfdata.stream import Stream, box, empty_box, flatten, is_full, unbox
from tfrobust.liveness import watch

Dataset: TypeAlias = tf.data.Dataset

_STRETCH_BYTES = 2**22
_LONGEST_STRETCH = 64
_USUAL_SIDE = 256


def guard_functions(stream: Stream, functions: Sequence[Traced]) -> Stream:
    """Maps `functions` over `stream`, one after another. Where one raises, the box is emptied."""
    spec = functions[-1].output_spec
    if all(map(graphs.is_infallible, functions)) and not stream.guarded:

        def apply(key: tf.Tensor, value: Any) -> tuple[tf.Tensor, Any]:
            return key, _run(functions, value)

        if calls := functions[-1].parallel_calls:
            return stream.but(elements=stream.elements.map(apply, calls, True), spec=spec)
        return stream.but(elements=_mapped(stream.elements, apply, functions), spec=spec)
    if any(map(graphs.reads_files, functions)):
        stream = stream.named_by_values()
    guard = _Guard(stream, functions)
    length = 1 if guard.journalled or stream.batched else _stretch_length([stream.spec, spec])
    attempts = inline_map(stream.grouped(stream.boxed().elements, length), guard.attempts)
    if threads := _threads(functions, length):
        results = attempts.interleave(lambda each: each, threads, 1, threads, deterministic=True)
    else:
        results = attempts.flat_map(lambda each: each)
    return stream.but(elements=results.unbatch(), spec=spec, guarded=True)


def _stretch_length(specs: Any) -> int:
    """Returns how many elements share a data set, which costs more than a small one's work."""
    size = 0
    for part in flatten(specs):
        sides = [None, None, 3] if part.shape.rank is None else part.shape
        size += math.prod(side or _USUAL_SIDE for side in sides) * part.dtype.size
    return min(max(_STRETCH_BYTES // max(size, 1), 1), _LONGEST_STRETCH)


def _threads(functions: Sequence[Traced], length: int) -> int | None:
    """Returns how many stretches to map at once, or `None` for one on the reader's thread."""
    stateful = list(filter(graphs.is_stateful, functions))
    if any(not each.parallel_calls or tf_private.ops_are_deterministic() for each in stateful):
        return None
    if calls := max(each.parallel_calls or 0 for each in functions):
        return calls
    is_light = length == _LONGEST_STRETCH and not any(map(graphs.reads_files, functions))
    return None if is_light else os.cpu_count() or 1


def _mapped(dataset: Dataset, function: Any, calling: Sequence[Traced]) -> Dataset:
    if all(map(graphs.can_run_inline, calling)):
        return inline_map(dataset, function)
    return dataset.map(tf.autograph.experimental.do_not_convert(function))


def _run(functions: Sequence[Traced], value: Any) -> Any:
    for function in functions:
        value = function(value)
    return value


class _Guard:
    """The two attempts on each element. `attempts` and `_first` are traced."""

    def __init__(self, stream: Stream, functions: Sequence[Traced]) -> None:
        self._stream, self._functions = stream, functions
        self._ledger, self._catalogue = stream.ledger, stream.catalogue
        reads = stream.named and any(map(graphs.reads_files, functions))
        self.journalled = watch.supervised() and reads and not stream.batched
        # Finding the cause is slow, and a file that fails again in each epoch has the same one.
        self._known: dict[SampleId, Fault] = {}
        self._tokens: dict[SampleId, list[int]] = {}

    def attempts(self, keys: tf.Tensor, notes: tf.Tensor, boxes: tf.Tensor) -> Dataset:
        """Returns a data set of one element: the keys, notes and boxes that a stretch becomes."""
        rows = tf.range(tf.size(notes, tf.int64))
        stretch = Dataset.from_tensor_slices((rows, keys, boxes))
        passed = _mapped(stretch, self._first, self._functions).ignore_errors()
        # The last result is an empty box, for all the rows that have none of their own.
        blank = Dataset.from_tensors((tf.size(rows, tf.int64), empty_box()))

        def finish(found: tf.Tensor, results: tf.Tensor) -> tuple[tf.Tensor, ...]:
            def mended() -> tuple[tf.Tensor, ...]:
                inputs = [keys, notes, boxes, found, results]
                types = [tf.int64, tf.string, tf.variant]
                return tuple(tf.py_function(self._ledger.callback(self._mend), inputs, types))

            is_whole = tf.size(found) > tf.size(rows)
            made = inline_cond(is_whole, lambda: (keys, notes, tf.gather(results, rows)), mended)
            open_sides = [None] * (1 + self._stream.batched)
            shapes = [[*open_sides, *self._stream.key_shape], [None], [None]]
            return tuple(
                tf.raw_ops.PlaceholderWithDefault(input=part, shape=shape)
                if part.dtype == tf.int64 and part.shape.rank
                else tf.ensure_shape(part, shape)
                for part, shape in zip(made, shapes, strict=True)
            )

        return inline_map(passed.concatenate(blank).batch(tf.size(rows, tf.int64) + 1), finish)

    def _first(self, row: tf.Tensor, key: tf.Tensor, boxed: tf.Tensor) -> tuple[tf.Tensor, ...]:
        value = unbox(boxed, self._stream.spec)  # This raises for a box that is empty already.
        if not self.journalled:
            return row, box(_run(self._functions, value))
        begin, end = map(self._ledger.callback, (self._begin_read, self._end_read))
        with tf.control_dependencies([tf.numpy_function(begin, [key], tf.bool)]):
            result = box(_run(self._functions, value))
        with tf.control_dependencies([result]):
            tf.numpy_function(end, [key], tf.bool)
        return row, result

    def _begin_read(self, key: np.ndarray) -> bool:
        sample = self._catalogue.sample(key.tolist())
        self._tokens.setdefault(sample, []).append(watch.begin_read(sample.files))
        return True

    def _end_read(self, key: np.ndarray) -> bool:
        for token in self._tokens.pop(self._catalogue.sample(key.tolist()), ()):
            watch.end_read(token)
        return True

    def _mend(self, *tensors: tf.Tensor) -> tuple[Any, ...]:
        """Tries again each row that has no result. Returns the keys, notes and boxes."""
        keys, notes, found = (tensors[index].numpy() for index in (0, 1, 3))
        with tf.device("CPU"):
            boxes, results = tf.unstack(tensors[2]), tf.unstack(tensors[4])
            made = dict(zip(found.tolist(), results, strict=True))
            for row in range(len(notes)):
                if row in made or not is_full(boxes[row]):
                    continue
                value = unbox(boxes[row], self._stream.spec)
                if self._stream.batched:
                    kept, findings, made[row] = self._second_on_batch(keys[row], value)
                    keys = keys[:, kept]
                else:
                    findings, made[row] = self._second(keys[row], value)
                notes[row] += self._ledger.note(*findings)
            return keys, notes, tf.stack([made.get(row, results[-1]) for row in range(len(notes))])

    def _second(self, key: np.ndarray, value: Any) -> tuple[list[Finding], tf.Tensor]:
        if self.journalled:
            self._end_read(key)
        sample = self._catalogue.sample(key.tolist())
        result = self._known.get(sample) or self._try(sample, key, value)
        if not isinstance(result, Fault):
            return [], box(result)
        if sample.path:
            self._known[sample] = result
        return [Finding(result)], empty_box()

    def _second_on_batch(self, keys: np.ndarray, batch: Any) -> tuple[list[int], list, tf.Tensor]:
        samples, findings = self._catalogue.samples(keys), []
        kept = list(range(len(samples)))
        if _has_rows(self._stream.spec, batch, len(samples)):
            for row, sample in enumerate(samples):
                if isinstance(fault := self._try(sample, keys[row], _rows(batch, [row])), Fault):
                    findings.append(Finding(fault, sample))
                    kept.remove(row)
            if not kept:
                return kept, findings, empty_box()
            batch = _rows(batch, kept)
        try:
            return kept, findings, box(self._run_apart(batch))
        except tf.errors.OpError as error:
            if is_bug(error):
                raise
            rest = [samples[row] for row in kept]
            message = f"the batch of {len(rest)} that starts at {rest[0]}: {cause_of(error)}"
        lost = Fault(code="input_error", stage="batch", related=files_of(rest), message=message)
        return kept, [*findings, Finding(lost, together=len(rest))], empty_box()

    def _run_apart(self, value: Any) -> Any:
        for function in self._functions:
            value = function.run_apart(value)
        return value

    def _try(self, sample: SampleId, key: np.ndarray, value: Any) -> Any:
        """Runs the functions from Python. Returns their result, or else the `Fault`."""
        given, read = value, []
        try:
            with watch.reading(sample.files):
                for function in self._functions:
                    read += graphs.files_read(function, value)
                    value = function.run_apart(value)
            return value
        except FaultError as error:
            return error.fault
        except tf.errors.OpError as error:
            if is_bug(error):
                raise
            behind = graphs.files_read(function, value, error) if len(read) > 1 else []
            return input_fault(
                sample,
                error,
                given,
                function=self._run_apart,
                others=self._catalogue.neighbours(key),
                read=read,
                decoding=behind[0] if len(behind) == 1 else None,
            )


def _has_rows(spec: Any, batch: Any, count: int) -> bool:
    """Returns whether a batch has `count` rows, and may be given fewer."""
    return all(
        isinstance(each, (tf.TensorSpec, tf.RaggedTensorSpec))
        and each.shape.rank
        and each.shape[0] is None
        and leaf.shape[0] == count
        for each, leaf in zip(tf.nest.flatten(spec), tf.nest.flatten(batch), strict=True)
    )


def _rows(batch: Any, rows: list[int]) -> Any:
    return tf.nest.map_structure(lambda leaf: tf.gather(leaf, rows), batch)
