"""A try/except around a graph function, inside tf.data.

Each run of elements is mapped in a data set of its own, with `ignore_errors`. Only when the first
attempt on an element raises does a second run, and it calls the function from Python, where the
error can be read. `ignore_errors` so covers this function alone: an error from an earlier step
still reaches the reader, and cannot hang it.
"""

from __future__ import annotations

import collections
import dataclasses
import os
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tfrobust.faults import Fault, FaultError
from tfrobust.guards import tf_private
from tfrobust.guards.blame import files_read, input_fault
from tfrobust.guards.causes import cause_of, is_bug
from tfrobust.guards.keys import SampleKey, paths_of
from tfrobust.guards.ledger import Finding, Ledger, encode
from tfrobust.guards.shutdown import before_exit
from tfrobust.guards.stream import (
    Stream,
    box,
    contents,
    empty_box,
    flatten,
    is_full,
    pack,
    unbox,
    when_full,
)
from tfrobust.guards.tf_private import Traced
from tfrobust.liveness import watch

# Operations that cannot fail on floating-point tensors of the shapes that they were traced for.
_INFALLIBLE = frozenset(
    [
        "Abs",
        "AddV2",
        "Cast",
        "Const",
        "ExpandDims",
        "Identity",
        "Maximum",
        "Minimum",
        "Mul",
        "Neg",
        "NoOp",
        "OneHot",
        "Pack",
        "Placeholder",
        "RealDiv",
        "Reshape",
        "Sqrt",
        "Square",
        "Squeeze",
        "Sub",
    ]
)
_STATEFUL_BUT_PURE = frozenset({"Assert", "ReadFile"})
_RUN_BYTES = 2**20
_LONGEST_RUN = 32


def guard_functions(stream: Stream, functions: Sequence[Traced], ledger: Ledger) -> Stream:
    """Maps `functions` over `stream`, one after another. Where one raises, the box is emptied."""
    spec = functions[-1].output_spec
    if all(is_infallible(function) for function in functions) and not stream.guarded:
        elements = stream.elements.map(
            lambda key, findings, boxed: (
                key,
                findings,
                when_full(boxed, lambda: box(_run(functions, unbox(boxed, stream.spec)))),
            )
        )
        return dataclasses.replace(stream, elements=elements, spec=spec)
    guard = _Guard(stream, functions, ledger)
    length = _run_length(stream, functions)
    runs = stream.elements.batch(length)
    calls = _parallel_calls(functions)
    if calls is None:
        elements = runs.flat_map(guard.attempts)
    else:
        cycle = calls if calls > 0 else os.cpu_count() or 1
        elements = runs.interleave(guard.attempts, cycle, length, cycle, deterministic=True)
    elements = elements.map(guard.checked)
    return dataclasses.replace(stream, elements=elements, spec=spec, guarded=True)


def is_infallible(function: Traced) -> bool:
    """Returns whether `function` is plain arithmetic on shapes that are known."""
    operations = function.function.graph.get_operations()
    return all(
        operation.type in _INFALLIBLE
        and not (operation.type == "RealDiv" and operation.outputs[0].dtype.is_integer)
        and all(output.shape.is_fully_defined() for output in operation.outputs)
        for operation in operations
    )


def is_stateful(function: Traced) -> bool:
    """Returns whether the result of `function` may depend on the order of its calls."""
    return any(
        operation.op_def.is_stateful and operation.type not in _STATEFUL_BUT_PURE
        for operation in function.function.graph.get_operations()
    )


def _run_length(stream: Stream, functions: Sequence[Traced]) -> int:
    """Returns how many elements share a data set, which costs more than a small one's work.

    Several runs are read ahead, so only samples that are known to be small are grouped. And
    `batch` would lose those that it holds if the stream raised.
    """
    parts = flatten([stream.spec, functions[-1].output_spec])
    is_known = all(part.shape.is_fully_defined() for part in parts)
    if stream.fallible or stream.batched or not is_known:
        return 1
    size = sum(part.shape.num_elements() * part.dtype.size for part in parts)
    has_files = any(part.dtype in (tf.string, tf.variant) for part in parts)
    return 1 if has_files else min(max(_RUN_BYTES // max(size, 1), 1), _LONGEST_RUN)


def _parallel_calls(functions: Sequence[Traced]) -> int | None:
    stateful = [function for function in functions if is_stateful(function)]
    if stateful and tf_private.ops_are_deterministic():
        return None
    if any(function.parallel_calls is None for function in stateful):
        return None
    return max(function.parallel_calls or tf.data.AUTOTUNE for function in functions)


def _run(functions: Sequence[Traced], value: Any) -> Any:
    for function in functions:
        value = function(value)
    return value


class _Guard:
    """The two attempts on each element. Methods with tensors as results are traced."""

    def __init__(self, stream: Stream, functions: Sequence[Traced], ledger: Ledger) -> None:
        self._spec = stream.spec
        self._functions = functions
        self._ledger = ledger
        self._batched = stream.batched
        self._divisible = stream.batched and all(
            isinstance(leaf, (tf.TensorSpec, tf.RaggedTensorSpec))
            and leaf.shape.rank
            and leaf.shape[0] is None
            for leaf in tf.nest.flatten(stream.spec)
        )
        self._journalled = watch.supervised() and stream.names > 0 and not stream.batched
        # Finding the cause is slow, and a file that fails again in each epoch has the same one.
        self._known: dict[tuple[str, ...], Fault] = {}
        self._tokens: dict[tuple[bytes, ...], list[int]] = collections.defaultdict(list)

    def attempts(self, keys: tf.Tensor, findings: tf.Tensor, boxes: tf.Tensor) -> tf.data.Dataset:
        """Returns a data set with, for each element, the first attempt that does not raise."""

        def attempt(state: tuple[tf.Tensor, tf.Tensor], number: tf.Tensor) -> tuple[Any, Any]:
            # An attempt that raises uses up its number, and leaves the state as it was.
            row, expected = state
            key, boxed = tf.gather(keys, row), tf.gather(boxes, row)
            new_key, found, result = tf.cond(
                is_full(boxed),
                lambda: tf.cond(
                    number == expected,
                    lambda: self._first(key, boxed),
                    lambda: self._second(key, boxed),
                ),
                lambda: (key, tf.constant(""), empty_box()),
            )
            new_key.set_shape(key.shape)
            found = tf.gather(findings, row) + tf.reshape(found, [])
            return (row + 1, number + 1), (new_key, found, tf.reshape(result, []))

        count, start = tf.size(findings, tf.int64), tf.constant(0, tf.int64)
        numbers = tf.data.Dataset.range(2 * count)
        return numbers.scan((start, start), attempt).ignore_errors().take(count)

    def _first(self, key: tf.Tensor, boxed: tf.Tensor) -> tuple[tf.Tensor, ...]:
        def run() -> tf.Tensor:
            return box(_run(self._functions, unbox(boxed, self._spec)))

        if not self._journalled:
            return key, tf.constant(""), run()
        found = tf.reshape(tf.numpy_function(self._begin_read, [key], tf.string), [])
        result = tf.cond(found == "", run, empty_box)
        ended = tf.numpy_function(self._end_read, [key, is_full(result)], tf.string)
        return key, found + tf.reshape(ended, []), result

    def _second(self, key: tf.Tensor, boxed: tf.Tensor) -> tuple[tf.Tensor, ...]:
        inputs = [key, *contents(boxed, self._spec)]
        new_key, found, result = tf.py_function(
            self._diagnose, inputs, [tf.string, tf.string, tf.variant]
        )
        return new_key, found, result

    def checked(self, key: tf.Tensor, found: tf.Tensor, boxed: tf.Tensor) -> tuple[tf.Tensor, ...]:
        """Raises, past `ignore_errors`, if the second attempt met a bug."""
        met_bug = tf.strings.regex_full_match(found, "(?s).*\0")
        with tf.control_dependencies([tf.Assert(~met_bug, [found], summarize=1)]):
            return tf.identity(key), found, boxed

    @before_exit()
    def _begin_read(self, key: np.ndarray) -> bytes:
        sample = SampleKey.parse(list(key))
        try:
            self._tokens[tuple(key)].append(watch.begin_read(sample.paths))
        except FaultError as error:
            return encode([Finding(error.fault, (sample,))])
        return b""

    def _end_read(self, key: np.ndarray, _after: Any = None) -> bytes:
        for token in self._tokens.pop(tuple(key), ()):
            watch.end_read(token)
        return b""

    @before_exit()
    def _diagnose(self, key: tf.Tensor, *parts: tf.Tensor) -> tuple[Any, ...]:
        """Runs the functions from Python. Returns the key, findings and box that result."""
        value = pack(self._spec, list(parts))
        try:
            with tf.device("CPU"):
                if self._batched:
                    return self._diagnose_batch(key, value)
                sample = SampleKey.parse(list(key.numpy()))
                fault = self._known.get(sample.paths)
                if fault is None:
                    result, fault = self._try(sample, value)
                    if fault is None:
                        return key, b"", box(result)
                    if sample.paths:
                        self._known[sample.paths] = fault
                return key, encode([Finding(fault, (sample,))]), empty_box()
        except BaseException as error:  # `ignore_errors` would swallow it; `checked` raises.
            self._ledger.stop = self._ledger.stop or error
            return key, f"{cause_of(error)}\0".encode(errors="replace"), empty_box()
        finally:
            if self._journalled:
                self._end_read(key.numpy())

    def _diagnose_batch(self, key: tf.Tensor, batch: Any) -> tuple[Any, ...]:
        samples = [SampleKey.parse(list(row)) for row in key.numpy()]
        findings, kept = [], list(range(len(samples)))
        sizes = {leaf.shape[0] for leaf in flatten(batch)[:1]} if self._divisible else set()
        if sizes == {len(samples)} or (self._divisible and _is_ragged(batch)):
            for row, sample in enumerate(samples):
                if fault := self._try(sample, _rows(batch, [row]))[1]:
                    findings.append(Finding(fault, (sample,)))
                    kept.remove(row)
            if not kept:
                return key, encode(findings), empty_box()
            batch = _rows(batch, kept)
        result, fault = self._try(SampleKey(samples[kept[0]].position), batch)
        if fault is None:
            return tf.gather(key, kept), encode(findings), box(result)
        rest = tuple(samples[row] for row in kept)
        message = f"the batch of {len(rest)} that starts at {fault.message}"
        lost = Fault(code="input_error", stage="batch", related=paths_of(rest), message=message)
        return key, encode([*findings, Finding(lost, rest)]), empty_box()

    def _try(self, sample: SampleKey, value: Any) -> tuple[Any, Fault | None]:
        given, read = value, []
        for function in self._functions:
            try:
                result = function.run_apart(value)
            except tf.errors.OpError as error:
                if is_bug(error):
                    raise
                read += files_read(function, value)
                return None, input_fault(sample, cause_of(error), given, read)
            read += files_read(function, value)
            value = result
        return value, None


def _is_ragged(batch: Any) -> bool:
    return isinstance(tf.nest.flatten(batch)[0], tf.RaggedTensor)


def _rows(batch: Any, rows: list[int]) -> Any:
    return tf.nest.map_structure(lambda leaf: tf.gather(leaf, rows), batch)
