"""Traces a model's step as a transaction, which commits or leaves no trace.

There are two ways back. A step that *selects* tests itself and keeps each variable's old or new
value, all inside one compiled function, so the host need not wait for it. Where it can, it
decides before the optimizer acts. A step that can raise half-way, as one outside XLA can, begins
with a `Snapshot`, which the host can restore.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf

from tfrobust.core.guards import tf_private
from tfrobust.core.training import keras_private
from tfrobust.core.training import variables as model_variables
from tfrobust.core.training.distribute.replicas import Replicas
from tfrobust.core.training.step import measures
from tfrobust.core.training.step.definition import StepDefinition
from tfrobust.core.training.step.gate import gated
from tfrobust.core.training.step.logs import merge_logs
from tfrobust.core.training.step.measures import MeasuredVariables
from tfrobust.core.training.step.probes import Probes
from tfrobust.core.training.step.snapshot import Snapshot
from tfrobust.core.training.step.totals import total_of


class Transaction:
    """The traced parts of a step. Each returns outputs, measures, and whether it has committed.

    Attributes:
        is_compiled: Whether the step runs under XLA, where it cannot raise half-way.
        selects: Whether it commits or rolls back by itself.
        talks_last: Whether all that can raise comes before the first exchange with other workers.
        captured: The variables that it uses, which Keras may not know of.
        selected: The variables between whose values the last trace selects.
    """

    def __init__(self, replicas: Replicas, task: StepDefinition, *, runs_ahead: bool) -> None:
        model = replicas.model
        self._replicas, self._model, self.task = replicas, model, task
        self.is_eager = bool(model.compiled and model.run_eagerly)
        self.uses_jit = bool(model.compiled and model.jit_compile and not replicas.static)
        self.is_compiled = self.uses_jit or replicas.is_tpu
        # A cluster's workers vote on the host, so each must be able to undo a step that it passed.
        self.selects = (self.is_compiled or runs_ahead) and replicas.cluster.size == 1
        self.talks_last = task.applies and replicas.cluster.size > 1 and _can_talk_last(replicas)
        self.captured: list[tf.Variable] = []
        self.selected: list[tf.Variable] = []
        self._is_summed: dict[int, bool] = {}
        self._known_finite: set[int] = set()
        self._probes = Probes(
            replicas, task, is_compiled=self.is_compiled, holds_back=self.talks_last
        )

    @property
    def variables(self) -> list[tf.Variable]:
        """The variables that are guarded."""
        found = [*model_variables.all_variables(self._model), *self.captured]
        learned = [] if self.task.trains else model_variables.learned_variables(self._model)
        return model_variables.distinct(found, without=learned)

    def layout(self, variables: Sequence[tf.Variable]) -> MeasuredVariables:
        """Returns which of `variables` are measured: no metric, and none known to be finite."""
        metrics = model_variables.metric_variables(self._model)
        state = model_variables.distinct(variables, without=metrics)
        floats = [each for each in state if each.dtype.is_floating]
        learned = set(map(id, model_variables.learned_variables(self._model)))
        with tf.init_scope():
            # One that starts at infinity, such as a running minimum, is not expected to be finite.
            for each in (each for each in floats if id(each) not in self._is_summed):
                first = model_variables.components(each)[0]
                is_summed = id(each) in learned or abs(float(total_of(first))) < 1e38
                self._is_summed[id(each)] = is_summed
        moving = model_variables.moving_statistics(self._model) if self.task.trains else []
        given = set(map(id, floats))  # A model that the trace has built has more by now.
        statistics = [each for each in moving if id(each) in given]
        summed = (each for each in floats if self._is_summed[id(each)])
        return MeasuredVariables(statistics, [v for v in summed if id(v) not in self._known_finite])

    def step(
        self, parts: Sequence[Any], weights: tf.Tensor, limits: tf.Tensor, commit: tf.Tensor
    ) -> tuple[Any, tf.Tensor, tf.Tensor]:
        """Runs one step. Its measures have a row for each replica, with variables if it selects."""
        model, replicas, task = self._model, self._replicas, self.task
        guarded = self.selected = self.variables if self.selects else []

        def replica_step(data: Any, weight: tf.Tensor, is_first: bool) -> tuple[Any, ...]:
            before = {id(each): measures.read(each) for each in guarded}
            data, findings = task.prepare(data), self._probes.begin(weight)
            with replicas.weighted(weight, learns=task.applies) as average_statistics:
                outputs = task.function(data)
            with tf_private.after_all_so_far() if self.talks_last else contextlib.nullcontext():
                average_statistics()
                if self.talks_last and findings.deferred:
                    findings.deferred[1]()
            losses = measures.losses_in(outputs, model) if task.gives_logs else {}
            numbers = measures.trace_step(data, losses, findings)
            self._known_finite = findings.known_finite
            if not self.selects:
                return outputs, tf.stack([1.0, *numbers]), commit
            state = self.layout(guarded).trace(lambda v: before[id(v)], measures.read)
            row = tf.concat([tf.stack(numbers), state], 0)
            passes = tf.reduce_all(tf.abs(row) <= tf.reshape(limits, [1 + row.shape[0]])[1:])
            passes, settled = commit & replicas.on_all(passes), set[int]()
            if findings.deferred:
                optimizer, update = findings.deferred
                with gated(getattr(optimizer, "inner_optimizer", optimizer), passes) as settled:
                    update()
            for each in (each for each in guarded if id(each) not in settled):
                if is_first or isinstance(each, tf.distribute.DistributedValues):
                    _select(each, passes, measures.read(each), before[id(each)])
            return outputs, tf.concat([[tf.cast(passes, tf.float32)], row], 0), passes

        with self._probes.installed():
            outputs, rows, commits = zip(*replicas.run(replica_step, parts, weights), strict=True)
        if task.gives_logs:
            with tf_private.after_all_so_far() if self.talks_last else contextlib.nullcontext():
                outputs = merge_logs(model, replicas, outputs, weights, across_workers=task.applies)
        return outputs, tf.stack(rows), commits[0]

    def behind_snapshot(
        self,
        snapshot: Snapshot,
        layout: MeasuredVariables,
        steps: Callable[[], tuple[Any, ...]],
    ) -> tuple[Any, tf.Tensor, tf.Tensor]:
        """Runs `steps` once `snapshot` is whole, and measures the variables if they have not."""
        with tf_private.strictly_after(snapshot.save()):
            outputs, rows, commit = steps()
        if not self.selects:
            rows = tf.concat([rows, self.measure(snapshot, layout)], 1)
        return outputs, rows, commit

    def measure(self, snapshot: Snapshot, layout: MeasuredVariables) -> tf.Tensor:
        """Returns the measures of each replica's variables, taken on its own device."""

        def row(replica: int) -> tf.Tensor:
            def part(variable: tf.Variable) -> tf.Variable:
                parts = model_variables.components(variable)
                return parts[replica % len(parts)]

            with tf.device(self._replicas.devices[replica]):
                measured = model_variables.distinct([*layout.statistics, *layout.summed])
                values = tf_private.read_all(list(map(part, measured)))
                now = dict(zip(map(id, measured), values, strict=True))
                return layout.trace(lambda v: snapshot.value_of(part(v)), lambda v: now[id(v)])

        return tf.stack([row(replica) for replica in range(self._replicas.count)])


def _can_talk_last(replicas: Replicas) -> bool:
    """Keras's own step uses nothing that its one update changes, so the update can wait."""
    model = replicas.model
    is_synchronized = any(getattr(e, "synchronized", 0) for e in keras_private.layers_in(model))
    is_plain = type(model).train_step is keras.Model.train_step and not model.run_eagerly
    return is_plain and replicas.count == 1 and not (is_synchronized or model.jit_compile)


def _select(variable: tf.Variable, passes: tf.Tensor, new: tf.Tensor, old: tf.Tensor) -> None:
    if variable.shape.is_fully_defined():
        value = tf.where(passes, new, old)
    else:
        value = tf.cond(passes, lambda: new, lambda: old)
    tf.raw_ops.AssignVariableOp(resource=variable.handle, value=value)
