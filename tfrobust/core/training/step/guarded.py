"""Runs a step from the host: launches it, reads its measures, and rolls it back if need be."""

from __future__ import annotations

import concurrent.futures
import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
import tensorflow as tf

from tfrobust.core.guards import native_log, tf_private
from tfrobust.core.liveness import watch
from tfrobust.core.training import variables
from tfrobust.core.training.batches import fits
from tfrobust.core.training.distribute.replicas import Replicas, Shards
from tfrobust.core.training.step import diagnosis, measures
from tfrobust.core.training.step.definition import StepDefinition
from tfrobust.core.training.step.failure import StepFailed
from tfrobust.core.training.step.measures import StepMeasures
from tfrobust.core.training.step.programs import Programs
from tfrobust.core.training.step.snapshot import Snapshot
from tfrobust.core.training.step.tracing import Program, Tracer
from tfrobust.core.training.step.transaction import Transaction

Steps = TypeVar("Steps")


@dataclasses.dataclass
class Call:
    """One or more steps that have been launched.

    Attributes:
        fetch: Waits for them, and returns the outputs of the last and the measures.
        committed: Whether all have committed, as a tensor that the next call can depend on.
        failure: What they raised, if anything. Their variables have been put back.
    """

    program: Program
    group: Sequence[Shards]
    limits: np.ndarray
    fetch: Callable[[], tuple[Any, np.ndarray]] | None = None
    committed: tf.Tensor | None = None
    failure: StepFailed | None = None


@dataclasses.dataclass
class Outcome:
    """How a call ended: how many of its `steps` stand, and why a single one does not."""

    steps: int
    outputs: Any = None
    reading: StepMeasures | None = None
    failure: StepFailed | None = None


class GuardedStep:
    """Does `task` on batches of `spec`. With `runs_ahead`, calls may be settled late."""

    def __init__(
        self, replicas: Replicas, task: StepDefinition, spec: Any, *, runs_ahead: bool = False
    ) -> None:
        self._replicas, self._model, self._task, self._spec = replicas, replicas.model, task, spec
        self.transaction = Transaction(replicas, task, runs_ahead=runs_ahead)
        single = task.trains and replicas.cluster.size > 1
        self._tracer = Tracer(replicas, self.transaction)
        self.programs = Programs(self._tracer.program, spec, static=replicas.static, single=single)
        self._fetcher = concurrent.futures.ThreadPoolExecutor(1) if runs_ahead else None
        self._switches = {each: replicas.constant(each) for each in (True, False)}
        self._limits: tuple[Any, ...] = (None,)
        self._created: list[tuple[tf.Variable, tf.Tensor]] = []
        self._largest = 0

    def __call__(
        self,
        shards: Shards,
        spikes: np.ndarray | None = None,
        *,
        commit: bool = True,
        lenient: bool = False,
    ) -> Outcome:
        """Runs one step to its end, or raises `StepFailed`.

        Without `commit`, it is only tried. If `lenient`, neither its loss nor its inputs fail it.
        """
        program, switch = self.programs.for_batch(shards.parts), self._switches[commit]
        outcome = self.settle(self.launch(program, [shards], spikes, after=switch, lenient=lenient))
        if outcome.failure is not None:
            raise outcome.failure
        if not (commit or self.transaction.selects):
            self.roll_back(program)
        return outcome

    def launch(
        self,
        program: Program,
        group: Sequence[Shards],
        spikes: np.ndarray | None,
        *,
        after: tf.Tensor | None = None,
        lenient: bool = False,
    ) -> Call:
        """Starts a step on each of `group`. Steps that select commit only if `after` is true."""
        limits, on_device = self._limits_of(program, spikes, lenient)
        call = Call(program, group, limits)
        controls = [on_device, self._switches[True] if after is None else after]
        spare = self._spare_copy(program, group)
        try:
            if self.transaction.is_eager:
                outputs, rows, call.committed = self._run_eagerly(program, group[0], controls)
                call.limits = self._limits_of(program, spikes, lenient)[0]
            else:
                outputs, rows, call.committed = self._run(program, group, controls)
        except BaseException as error:
            if spare is not None:
                spare.restore()
            elif program.snapshot is not None and program.snapshot.has_saved():
                self.roll_back(program)
            is_usual = fits(self._spec, group[0].parts[0])
            call.failure = diagnosis.failure_of_error(error, is_usual_batch=is_usual)
            if call.failure is None:
                raise
            native_log.handled(error)
            return call
        if self._fetcher is None:
            call.fetch = lambda: (outputs, rows.numpy())
        else:  # A copy to the host waits for all that has been launched, so a thread makes it.
            call.fetch = self._fetcher.submit(_on_host, outputs, rows).result
        return call

    def settle(self, call: Call) -> Outcome:
        """Waits for a call. Where no step stands and none has failed, it has to be made again."""
        program, count = call.program, len(call.group)
        if call.fetch is None:
            return Outcome(0, failure=call.failure if count == 1 else None)
        outputs, fetched = call.fetch()
        reading = StepMeasures(fetched, count, program.layout)
        if (reading.greatest <= call.limits).all():
            return Outcome(count, outputs, reading)
        if not self.transaction.selects:
            self.roll_back(program)
        if count > 1:
            steps = reading.steps[:, measures.COMMITTED].sum() if self.transaction.selects else 0
            return Outcome(int(steps))
        losses, parts = measures.losses_in(outputs, self._model), call.group[0].parts
        failure = diagnosis.failure_of_reading(reading, call.limits, list(losses), parts)
        return Outcome(0, failure=failure)

    def roll_back(self, program: Program) -> None:
        """Undoes the last call of a step that has a snapshot."""
        assert program.snapshot is not None
        program.snapshot.restore()
        for variable, initial in self._created:
            variable.assign(initial)

    def _limits_of(
        self, program: Program, spikes: np.ndarray | None, lenient: bool
    ) -> tuple[Any, ...]:
        known = (program.layout, lenient, spikes)
        if any(new is not old for new, old in zip(known, self._limits, strict=False)):
            limits = program.layout.limits(spikes, lenient=lenient)
            self._limits = (*known, limits, self._replicas.constant(limits))
        return self._limits[3:]

    def _spare_copy(self, program: Program, group: Sequence[Shards]) -> Snapshot | None:
        """XLA is given the variables' own memory, and the largest batch yet may run out."""
        if program.snapshot is not None or self.transaction.is_eager or not self._task.applies:
            return None
        before, self._largest = self._largest, max(self._largest, *(s.elements for s in group))
        return Snapshot.taken(self.transaction.variables) if 0 < before < self._largest else None

    def _run(self, program: Program, group: Sequence[Shards], controls: list[Any]) -> Any:
        size = 1 if len(group) == 1 else self._model.steps_per_execution
        tensors = [each for shards in group for each in shards.tensors]
        if size > 1:
            tensors += group[0].tensors * (size - len(group))
            tensors.append(tf.constant(len(group)))
        with self._patience(program, size):
            if size not in program.entries:
                program.entries[size] = self._tracer.entry(program, size)
            if program.snapshot is not None:
                program.snapshot.expect_save()
            return tf_private.call_flat(program.entries[size], [*controls, *tensors])

    def _patience(self, program: Program, size: int) -> contextlib.AbstractContextManager[None]:
        """The first call compiles, which the supervisor must not take for a hang."""
        return contextlib.nullcontext() if size in program.entries else watch.may_be_slow()

    def _run_eagerly(self, program: Program, shards: Shards, controls: list[Any]) -> Any:
        def remember(next_creator: Callable[..., tf.Variable], **settings: Any) -> tf.Variable:
            variable = next_creator(**settings)
            self._created += [(part, part.read_value()) for part in variables.components(variable)]
            return variable

        program.snapshot, self._created = self._tracer.snapshot(), []
        program.snapshot.expect_save()
        program.snapshot.save()
        with tf.variable_creator_scope(remember), self._patience(program, 1):
            outputs, rows, commit = self.transaction.step(shards.parts, shards.weights, *controls)
        program.entries[1] = None
        program.layout = self.transaction.layout(self.transaction.variables)
        state = self.transaction.measure(program.snapshot, program.layout)
        return outputs, tf.concat([rows, state], 1), commit


def kept_with(keras_function: Any, key: Any, make: Callable[[], Steps]) -> Steps:
    """Returns the steps of an earlier call that had the same `key`, or else makes them.

    They last as long as the function that Keras keeps for the model, which `compile` replaces.
    """
    attributes = vars(keras_function) if keras_function else {}
    if "tfrobust_steps" not in attributes or attributes["tfrobust_steps"][0] != key:
        attributes["tfrobust_steps"] = key, make()
    return attributes["tfrobust_steps"][1]


def _on_host(outputs: Any, rows: tf.Tensor) -> tuple[Any, np.ndarray]:
    with tf.device("CPU:0"):
        copies = tf.nest.map_structure(
            lambda each: each if each is None else tf.identity(each), outputs
        )
    return copies, rows.numpy()
