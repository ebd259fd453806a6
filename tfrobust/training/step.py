"""One step as a transaction: it commits, or it leaves no trace."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfrobust.faults import watch
from tfrobust.guards.causes import cause_of, is_bug, python_error_name
from tfrobust.training import finite, keras_private, variables
from tfrobust.training.batches import common_spec, fits, spec_of, with_open_batch
from tfrobust.training.replicas import Replicas
from tfrobust.training.transaction import Transaction

_STEP_ERRORS = (tf.errors.InvalidArgumentError, tf.errors.OutOfRangeError, tf.errors.DataLossError)
_MEMORY_ERRORS = (tf.errors.ResourceExhaustedError, MemoryError)

Compute = Callable[[list[Any], tf.Tensor], Any]


class StepFailed(Exception):
    """A step met a fault, and has been rolled back."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(code, message)
        self.code, self.message = code, message


@dataclasses.dataclass
class _Program:
    """The step for batches of one spec."""

    spec: Any
    run: Callable[[list[Any], tf.Tensor], tuple[Any, tf.Tensor]]
    graph: tf.Graph | None = None
    has_run: bool = False


class Step:
    """Runs `compute` on the replicas' data, and rolls back if it raises or leaves NaN behind.

    An error while the step is traced for the input's own spec is a bug, and is raised.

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
        self._spec = with_open_batch(spec) if replicas.total > 1 else spec
        self._is_eager = model.compiled and model.run_eagerly
        self._programs: list[_Program] = []
        self._captured: list[tf.Variable] = []
        self._transaction: Transaction | None = None
        self._created: list[tuple[tf.Variable, tf.Tensor]] = []

    @property
    def variables(self) -> list[tf.Variable]:
        """The variables that are guarded."""
        found = [*variables.all_variables(self._model), *self._captured]
        learned = [] if self._learns else variables.learned_variables(self._model)
        return variables.distinct(found, without=learned)

    def prepare(self) -> None:
        """Traces the step, which creates the variables that Keras makes lazily."""
        if not self._programs:
            with watch.patient():
                if self._replicas.strategy is not _default_strategy() and self._model.compiled:
                    with self._replicas.strategy.scope():
                        keras_private.build_symbolically(self._model, self._spec)
                self._programs.append(self._trace(self._spec))

    def __call__(self, parts: list[Any], weights: tf.Tensor) -> Any:
        """Returns what `compute` gives, or raises `StepFailed`."""
        self.prepare()
        program = self._program_for(parts)
        self.save()
        try:
            with self._running(program):
                outputs, is_finite = program.run(parts, weights)
                cause = None if is_finite else self._non_finite_cause(program, parts, outputs)
        except BaseException as error:
            self.roll_back()
            if failure := _as_failure(error, expected=program is self._programs[0]):
                raise failure from error
            raise
        if cause is not None:
            self.roll_back()
            raise StepFailed("non_finite", cause)
        return outputs

    def save(self) -> None:
        """Takes the snapshot that `roll_back` returns to."""
        if self._is_eager:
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

    def _program_for(self, parts: list[Any]) -> _Program:
        if self._replicas.static:
            wanted = spec_of(parts[0])
            found = (program for program in self._programs if program.spec == wanted)
        else:
            found = (each for each in self._programs if all(fits(each.spec, p) for p in parts))
        if (program := next(found, None)) is not None:
            return program
        if not self._replicas.static:
            wanted = with_open_batch(spec_of(parts[0]))
            if self._learns and self._replicas.cluster.size > 1:
                # Tracing on one worker alone would put the workers' collectives out of step.
                raise StepFailed("step_error", f"the batch has {_shapes(parts[0])}, unlike others")
            # From the third shape on, sizes are left open, so that tracing comes to an end.
            wanted = (
                len(self._programs) > 1 and common_spec(self._programs[-1].spec, wanted)
            ) or wanted
        try:
            with watch.patient():
                self._programs.append(self._trace(wanted))
        except (ValueError, TypeError, tf.errors.InvalidArgumentError) as error:
            message = f"the batch has {_shapes(parts[0])}, unlike others: {cause_of(error)}"
            raise StepFailed("step_error", message) from error
        return self._programs[-1]

    def _trace(self, spec: Any) -> _Program:
        if self._is_eager:
            return _Program(spec, lambda parts, weights: (self._compute(parts, weights), False))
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
        return _Program(spec, run, step.graph)

    @contextlib.contextmanager
    def _running(self, program: _Program) -> Iterator[None]:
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

    def _non_finite_cause(self, program: _Program, parts: list[Any], outputs: Any) -> str | None:
        """Looks closely, after the quick test has failed or where there is none."""
        assert self._transaction is not None
        name = self._transaction.first_non_finite()
        for variable, initial in self._created:
            if variable.dtype.is_floating and np.isfinite(initial).all():
                name = name or (None if np.isfinite(variable).all() else variable.name)
        return finite.cause(name, outputs, parts, program.graph)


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


def _default_strategy() -> tf.distribute.Strategy | None:
    return None if tf.distribute.has_strategy() else tf.distribute.get_strategy()


def _shapes(data: Any) -> str:
    leaves = (leaf for leaf in tf.nest.flatten(data) if leaf is not None)
    return ", ".join(f"{leaf.dtype.name} {tuple(leaf.shape)}" for leaf in leaves)
