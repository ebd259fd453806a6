"""One step as a transaction: it commits, or it leaves no trace."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfrobust.guards.causes import cause_of, is_bug, python_error_name
from tfrobust.liveness import watch
from tfrobust.training import keras_private, variables
from tfrobust.training.batches import fits
from tfrobust.training.distribute.replicas import Replicas
from tfrobust.training.step import finite
from tfrobust.training.step.failure import StepFailed
from tfrobust.training.step.programs import Program, Programs
from tfrobust.training.step.transaction import Transaction

_STEP_ERRORS = (tf.errors.InvalidArgumentError, tf.errors.OutOfRangeError, tf.errors.DataLossError)
_MEMORY_ERRORS = (tf.errors.ResourceExhaustedError, MemoryError)

Compute = Callable[[list[Any], tf.Tensor], Any]


class Step:
    """Runs `compute` on the replicas' data, and rolls back if it raises or leaves NaN behind.

    Args:
        model: The model whose variables are guarded.
        replicas: Its replicas.
        compute: A traceable function of each replica's data and their weights.
        spec: The spec of a batch.
        learns: Whether weights and optimizers are guarded too, and not only seeds and metrics.
    """

    def __init__(
        self, model: keras.Model, replicas: Replicas, compute: Compute, spec: Any, *, learns: bool
    ) -> None:
        self._model = model
        self._replicas = replicas
        self._compute = compute
        self._learns = learns
        self._spec = spec
        self._is_eager = model.compiled and model.run_eagerly
        single = learns and replicas.cluster.size > 1
        self.programs = Programs(self._trace, spec, static=replicas.static, single=single)
        self._captured: list[tf.Variable] = []
        self._transaction: Transaction | None = None
        self._created: list[tuple[tf.Variable, tf.Tensor]] = []

    @property
    def variables(self) -> list[tf.Variable]:
        """The variables that are guarded."""
        found = [*variables.all_variables(self._model), *self._captured]
        learned = [] if self._learns else variables.learned_variables(self._model)
        return variables.distinct(found, without=learned)

    def __call__(self, parts: list[Any], weights: tf.Tensor) -> Any:
        """Returns what `compute` gives, or raises `StepFailed`."""
        program = self.programs.for_batch(parts)
        self.save()
        try:
            with self._running(program):
                outputs, is_finite = program.run(parts, weights)
                cause = None if is_finite else self._non_finite_cause(program, parts, outputs)
        except BaseException as error:
            self.roll_back()
            if failure := _as_failure(error, expected=fits(self._spec, parts[0])):
                raise failure from error
            raise
        if cause is not None:
            self.roll_back()
            raise StepFailed("non_finite", cause, overflowed=finite.loss_overflowed(outputs))
        return outputs

    def save(self) -> None:
        """Takes the snapshot that `roll_back` returns to."""
        if self._is_eager or self._transaction is None:
            self._guard()
            self._created.clear()
        assert self._transaction is not None
        self._transaction.save()

    def roll_back(self) -> None:
        """Returns every variable to the last snapshot."""
        assert self._transaction is not None
        self._transaction.restore()
        for variable, initial in self._created:
            variable.assign(initial)

    def _guard(self) -> Transaction:
        current = self.variables
        known = [] if self._transaction is None else self._transaction.variables
        if self._transaction is None or [*map(id, current)] != [*map(id, known)]:
            self._transaction = Transaction(current)
        return self._transaction

    def _trace(self, spec: Any) -> Program:
        strategy = self._replicas.strategy
        if self._model.compiled and (
            tf.distribute.has_strategy() or strategy is not tf.distribute.get_strategy()
        ):
            with strategy.scope():
                keras_private.build_symbolically(self._model, spec)
        if self._is_eager:
            return Program(spec, lambda parts, weights: (self._compute(parts, weights), False))
        count = self._replicas.count
        signature = [spec] * count, tf.TensorSpec([count], tf.float32)
        jit_compile = self._model.compiled and self._model.jit_compile and not self._replicas.static
        # As in Keras, a step is traced without AutoGraph.
        plain = tf.autograph.experimental.do_not_convert(lambda *inputs: self._compute(*inputs))
        step = tf.function(plain, jit_compile=bool(jit_compile)).get_concrete_function(*signature)
        self._captured += variables.captured_variables(step)
        transaction = self._guard()

        def checked_step(parts: list[Any], weights: tf.Tensor) -> tuple[Any, tf.Tensor]:
            outputs = step(parts, weights)
            return outputs, finite.quick_test(transaction.sums(), outputs, parts)

        run = tf.function(checked_step, autograph=False).get_concrete_function(*signature)
        optimizers = variables.optimizers_of(self._model) if self._learns else []
        return Program(
            spec, run, functools.cache(lambda: finite.tests_for_nan(step.graph, optimizers))
        )

    @contextlib.contextmanager
    def _running(self, program: Program) -> Iterator[None]:
        if program.has_run and not self._is_eager:
            yield
            return

        def remember(next_creator: Callable[..., tf.Variable], **settings: Any) -> tf.Variable:
            variable = next_creator(**settings)
            self._created += [(part, part.read_value()) for part in variables.components(variable)]
            return variable

        with contextlib.ExitStack() as stack:
            if self._is_eager:
                stack.enter_context(tf.variable_creator_scope(remember))
            if not program.has_run:
                stack.enter_context(watch.patient())
            yield
        program.has_run = True

    def _non_finite_cause(self, program: Program, parts: list[Any], outputs: Any) -> str | None:
        """Looks closely, after the quick test has failed or where there is none."""
        assert self._transaction is not None
        name = self._transaction.first_non_finite()
        for variable, initial in self._created:
            if variable.dtype.is_floating and np.isfinite(initial).all():
                name = name or (None if np.isfinite(variable).all() else variable.name)
        return finite.cause(name, outputs, parts, program.expects_nan)


def _as_failure(error: BaseException, *, expected: bool) -> StepFailed | None:
    """Returns the fault that `error` is, or `None` if it is a bug or an interrupt."""
    if isinstance(error, _MEMORY_ERRORS):
        return StepFailed("out_of_memory", cause_of(error))
    if is_bug(error) or python_error_name(error) == "TypeError":
        return None
    # An eager step is not traced, so a batch of another shape shows as a Python error.
    if isinstance(error, _STEP_ERRORS) or (not expected and isinstance(error, ValueError)):
        return StepFailed("step_error", cause_of(error))
    return None
