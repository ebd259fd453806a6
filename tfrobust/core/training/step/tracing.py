"""Turns a transaction into the functions that the host calls: of one step, or of several."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tfrobust.core.training import keras_private, variables
from tfrobust.core.training.batches import packed, tensors_of
from tfrobust.core.training.distribute.replicas import Replicas
from tfrobust.core.training.step.measures import COLUMNS, MeasuredVariables
from tfrobust.core.training.step.snapshot import Snapshot
from tfrobust.core.training.step.transaction import Transaction

_CONTROLS = [tf.TensorSpec([None], tf.float32), tf.TensorSpec([], tf.bool)]
# A GPU has no lists of short integers, and floats hold them exactly.
_HELD_AS = {tf.uint8: tf.float16, tf.int8: tf.float16, tf.uint16: tf.float32, tf.int16: tf.float32}


@dataclasses.dataclass(eq=False)
class Program:
    """The step for batches of one spec.

    Attributes:
        step: A function of the limits, whether to commit, and a batch's flat tensors. An eager
            model has none.
        entries: What the host calls, by the most steps that it runs.
    """

    spec: Any
    layout: MeasuredVariables
    snapshot: Snapshot | None
    step: Any = None
    entries: dict[int, Any] = dataclasses.field(default_factory=dict)


class Tracer:
    """Traces one transaction, for each spec of batch that it meets."""

    def __init__(self, replicas: Replicas, transaction: Transaction) -> None:
        self._replicas, self._transaction = replicas, transaction
        self._snapshot: Snapshot | None = None

    def program(self, spec: Any) -> Program:
        """Traces the step for `spec`, which creates the variables that it needs."""
        model, strategy, transaction = (
            self._replicas.model,
            self._replicas.strategy,
            self._transaction,
        )
        if transaction.task.gives_logs and (
            tf.distribute.has_strategy() or strategy is not tf.distribute.get_strategy()
        ):
            with strategy.scope():
                keras_private.build_symbolically(model, spec)
        step = None if transaction.is_eager else self._step(spec)
        if transaction.selects and _ids(transaction.selected) != _ids(transaction.variables):
            step = self._step(spec)  # Only tracing shows the variables that Keras does not track.
        needs_none = transaction.is_eager or (transaction.is_compiled and transaction.selects)
        snapshot = None if needs_none else self.snapshot()
        return Program(spec, transaction.layout(transaction.variables), snapshot, step)

    def entry(self, program: Program, size: int) -> Any:
        """Returns a function that runs one step, or else up to `size`, behind one snapshot.

        For several, it takes the tensors of `size` batches, and then how many of them to run.
        """
        signature = self._signature(program.spec)
        if size == 1 and program.snapshot is None:
            return program.step

        def steps(*inputs: tf.Tensor) -> Any:
            return program.step(*inputs) if size == 1 else _in_a_loop(program.step, size, *inputs)

        def execution(*inputs: tf.Tensor) -> Any:
            if program.snapshot is None:
                return steps(*inputs)
            snapshot, layout = program.snapshot, program.layout
            return self._transaction.behind_snapshot(snapshot, layout, lambda: steps(*inputs))

        count = [tf.TensorSpec([], tf.int32)] if size > 1 else []
        return _traced(execution, [*signature * size, *count])

    def snapshot(self) -> Snapshot:
        """Returns a snapshot for every variable that is known, which the programs share."""
        current = self._transaction.variables
        if self._snapshot is None or _ids(self._snapshot.variables) != _ids(current):
            self._snapshot = Snapshot(current)
        return self._snapshot

    def _signature(self, spec: Any) -> list[tf.TensorSpec]:
        replicas = self._replicas
        weights = [tf.TensorSpec([replicas.count], tf.float32)] if replicas.total > 1 else []
        return [*tensors_of([spec] * replicas.count), *weights]

    def _step(self, spec: Any) -> Any:
        replicas, transaction = self._replicas, self._transaction

        def step(limits: tf.Tensor, commit: tf.Tensor, *tensors: tf.Tensor) -> Any:
            weights = tensors[-1] if replicas.total > 1 else tf.ones([1])
            return transaction.step(
                packed([spec] * replicas.count, tensors), weights, limits, commit
            )

        traced = _traced(step, self._signature(spec), jit_compile=transaction.uses_jit)
        transaction.captured += variables.captured_variables(traced)
        return traced


def _traced(function: Callable[..., Any], signature: list[Any], jit_compile: bool = False) -> Any:
    plain = tf.autograph.experimental.do_not_convert(function)  # As Keras traces a step.
    specs = [tf.TensorSpec(each.shape, each.dtype) for each in signature]
    return tf.function(plain, jit_compile=jit_compile).get_concrete_function(*_CONTROLS, *specs)


def _in_a_loop(step: Any, size: int, limits: tf.Tensor, commit: tf.Tensor, *inputs: Any) -> Any:
    """The measures are those of each step, and then those of the variables after the last."""
    *tensors, count = inputs
    width, columns = len(tensors) // size, []
    for first, tensor in enumerate(tensors[:width]):
        column = tf.TensorArray(
            _HELD_AS.get(tensor.dtype, tensor.dtype), size, element_shape=tensor.shape
        )
        for number, each in enumerate(tensors[first::width]):
            column = column.write(number, tf.cast(each, column.dtype))
        columns.append(column)
    structure, row, _ = step.structured_outputs

    def body(number: tf.Tensor, commit: tf.Tensor, rows: Any, _: Any) -> tuple[Any, ...]:
        batch = (tf.cast(c.read(number), t.dtype) for c, t in zip(columns, tensors, strict=False))
        outputs, row, commit = step(limits, commit, *batch)
        return number + 1, commit, rows.write(number, row), tensors_of(outputs)

    results, scalar = tensors_of(structure), tf.TensorShape([])
    blanks = [tf.zeros([length or 0 for length in each.shape], each.dtype) for each in results]
    _, commit, rows, last = tf.while_loop(
        lambda number, *_: number < count,
        body,
        (0, commit, tf.TensorArray(tf.float32, count, element_shape=row.shape), blanks),
        (scalar, scalar, tf.TensorShape(None), [each.shape for each in results]),
        parallel_iterations=1,
    )
    rows = tf.transpose(rows.stack(), [1, 0, 2])
    of_steps = tf.reshape(rows[:, :, :COLUMNS], [row.shape[0], -1])
    return packed(structure, last), tf.concat([of_steps, rows[:, -1, COLUMNS:]], 1), commit


def _ids(values: Sequence[Any]) -> list[int]:
    return list(map(id, values))
