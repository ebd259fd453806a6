"""Traces a model's step as a transaction, which commits or leaves no trace.

There are two ways back. A step that *selects* tests itself and keeps each variable's old or new
value, all inside one compiled function, so the host need not wait for it. A step that can raise
half-way, as one outside XLA can, begins with a `Snapshot`, which the host can restore.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tfrobust.core.guards import tf_private
from tfrobust.core.training import variables as model_variables
from tfrobust.core.training.distribute.replicas import Replicas
from tfrobust.core.training.step import measures
from tfrobust.core.training.step.logs import merge_logs
from tfrobust.core.training.step.measures import MeasuredVariables
from tfrobust.core.training.step.probes import Probes
from tfrobust.core.training.step.snapshot import Snapshot


@dataclasses.dataclass(frozen=True, kw_only=True)
class StepDefinition:
    """What a step does.

    Attributes:
        function: A model's `train_step`, `test_step` or `predict_step`.
        prepare: Makes a batch into what `function` takes.
        trains: Whether weights and optimizers are guarded too, and not only seeds and metrics.
        applies: Whether the optimizers act.
        measures_gradients: Whether the backward pass is judged.
        updates_metrics: Whether the metrics other than the losses are updated.
        gives_logs: Whether the replicas' outputs are merged as logs, rather than listed.
    """

    function: Callable[[Any], Any]
    prepare: Callable[[Any], Any] = lambda data: data
    trains: bool = False
    applies: bool = False
    measures_gradients: bool = False
    updates_metrics: bool = True
    gives_logs: bool = True


class Transaction:
    """The traced parts of a step. Each returns outputs, measures, and whether it has committed.

    Attributes:
        is_compiled: Whether the step runs under XLA, where it cannot raise half-way.
        selects: Whether it commits or rolls back by itself.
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
        self.captured: list[tf.Variable] = []
        self.selected: list[tf.Variable] = []
        self._is_summed: dict[int, bool] = {}
        self._probes = Probes(
            replicas,
            trains=task.trains,
            applies=task.applies,
            measures_gradients=task.measures_gradients,
            updates_metrics=task.updates_metrics,
            is_compiled=self.is_compiled,
        )

    @property
    def variables(self) -> list[tf.Variable]:
        """The variables that are guarded."""
        found = [*model_variables.all_variables(self._model), *self.captured]
        learned = [] if self.task.trains else model_variables.learned_variables(self._model)
        return model_variables.distinct(found, without=learned)

    def layout(self, variables: Sequence[tf.Variable]) -> MeasuredVariables:
        """Returns which of `variables` are measured. Those of the metrics are not."""
        metrics = model_variables.metric_variables(self._model)
        state = model_variables.distinct(variables, without=metrics)
        floats = [each for each in state if each.dtype.is_floating]
        learned = set(map(id, model_variables.learned_variables(self._model)))
        with tf.init_scope():
            # One that starts at infinity, such as a running minimum, is not expected to be finite.
            for each in (each for each in floats if id(each) not in self._is_summed):
                first = model_variables.components(each)[0]
                is_summed = id(each) in learned or abs(float(measures.total_of(first))) < 1e38
                self._is_summed[id(each)] = is_summed
        statistics = model_variables.moving_statistics(self._model) if self.task.trains else []
        return MeasuredVariables(statistics, [each for each in floats if self._is_summed[id(each)]])

    def step(
        self, parts: Sequence[Any], weights: tf.Tensor, limits: tf.Tensor, commit: tf.Tensor
    ) -> tuple[Any, tf.Tensor, tf.Tensor]:
        """Runs one step. Its measures have a row for each replica, with variables if it selects."""
        model, replicas, task = self._model, self._replicas, self.task
        guarded = self.selected = self.variables if self.selects else []
        layout = self.layout(guarded) if self.selects else None

        def replica_step(data: Any, weight: tf.Tensor, is_first: bool) -> tuple[Any, ...]:
            before = {id(each): measures.read(each) for each in guarded}
            data, findings = task.prepare(data), self._probes.begin(weight)
            outputs = replicas.weighted(task.function, data, weight, learns=task.applies)
            losses = measures.losses_in(outputs, model) if task.gives_logs else {}
            numbers = measures.trace_step(data, losses, findings)
            if layout is None:
                return outputs, tf.stack([1.0, *numbers]), commit
            after = {id(each): measures.read(each) for each in guarded}
            state = layout.trace(
                lambda v: before[id(v)], lambda v: after[id(v)], findings.known_finite
            )
            row = tf.concat([tf.stack(numbers), state], 0)
            passes = tf.reduce_all(tf.abs(row) <= tf.reshape(limits, [1 + row.shape[0]])[1:])
            passes = commit & replicas.on_all(passes)
            for each in guarded:
                if is_first or isinstance(each, tf.distribute.DistributedValues):
                    _select(each, passes, after[id(each)], before[id(each)])
            return outputs, tf.concat([[tf.cast(passes, tf.float32)], row], 0), passes

        with self._probes.installed():
            outputs, rows, commits = zip(*replicas.run(replica_step, parts, weights), strict=True)
        if task.gives_logs:
            outputs = merge_logs(model, replicas, outputs, weights, across_workers=task.applies)
        return outputs, tf.stack(rows), commits[0]

    def behind_snapshot(
        self, snapshot: Snapshot, layout: MeasuredVariables, steps: Callable[[], tuple[Any, ...]]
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
                return layout.trace(lambda each: snapshot.value_of(part(each)), part)

        return tf.stack([row(replica) for replica in range(self._replicas.count)])


def _select(variable: tf.Variable, passes: tf.Tensor, new: tf.Tensor, old: tf.Tensor) -> None:
    if variable.shape.is_fully_defined():
        value = tf.where(passes, new, old)
    else:
        value = tf.cond(passes, lambda: new, lambda: old)
    tf.raw_ops.AssignVariableOp(resource=variable.handle, value=value)
