"""Looks into a step as it is traced, at the values that it does not return."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import re
import threading
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfrobust.core.training import keras_private
from tfrobust.core.training.distribute.replicas import Replicas, scaled
from tfrobust.core.training.step.definition import StepDefinition
from tfrobust.core.training.step.gradient_memory import GradientMemory
from tfrobust.core.training.step.totals import alike
from tfrobust.core.training.variables import optimizers_of

# A finite gradient and rate give these a finite update.
_PREDICTABLE = (keras.optimizers.SGD, keras.optimizers.Adam, keras.optimizers.RMSprop)
# These spread a NaN over their outputs, where a ReLU or a pooling can then hide it.
_KERNEL_LAYERS = (
    *(keras.layers.Dense, keras.layers.EinsumDense),
    *(getattr(keras.layers, name) for name in dir(keras.layers) if re.search(r"Conv\dD", name)),
)


@dataclasses.dataclass
class ProbeResults:
    """What the probes saw on one replica.

    Attributes:
        weight: The replica's weight.
        graph: Where the step is traced. A tensor of an inner branch or function cannot leave it.
        gradients: The norm of the gradients that each optimizer takes unclipped.
        updates: The norm times the learning rate, where that vouches for variables.
        known_finite: The ids of the variables that stay finite if `updates` are.
        strays: For each lookup, whether an index was out of range.
        losses: What each running mean of a loss was given, by its name.
        bad_inputs: For each first layer with a kernel, whether it was given NaN or infinity.
        covered: The operations whose values `bad_inputs` has dealt with.
        hides_overflow: Whether a loss scale keeps bad gradients from showing.
        deferred: The optimizer that has been held back until the step is judged, and its update.
    """

    weight: tf.Tensor
    graph: tf.Graph = dataclasses.field(default_factory=tf.compat.v1.get_default_graph)
    gradients: list[tf.Tensor] = dataclasses.field(default_factory=list)
    updates: list[tf.Tensor] = dataclasses.field(default_factory=list)
    known_finite: set[int] = dataclasses.field(default_factory=set)
    strays: list[tf.Tensor] = dataclasses.field(default_factory=list)
    losses: dict[str, tf.Tensor] = dataclasses.field(default_factory=dict)
    bad_inputs: list[tf.Tensor] = dataclasses.field(default_factory=list)
    covered: set[tf.Operation] = dataclasses.field(default_factory=set)
    hides_overflow: bool = False
    deferred: tuple[Any, Callable[[], None]] | None = None

    @property
    def is_in_reach(self) -> bool:
        """Whether a tensor that is made now can be used at the end of the step."""
        return tf.executing_eagerly() or tf.compat.v1.get_default_graph() is self.graph


class Probes:
    """Stands in for each optimizer's `apply`, each loss's `update_state`, and some layers' `call`.

    Args:
        replicas: The model's replicas, by whose weights the gradients are scaled.
        task: What the step does. If it trains, a NaN that matters shows in the gradients.
        is_compiled: Whether the step runs under XLA.
        holds_back: Whether every update is left in `deferred`. Otherwise only one is whose
            gradients vouch for its result, and only under XLA with one replica.
    """

    def __init__(
        self, replicas: Replicas, task: StepDefinition, *, is_compiled: bool, holds_back: bool
    ) -> None:
        self._replicas, self._model, self._task = replicas, replicas.model, task
        self._is_compiled, self._holds_back = is_compiled, holds_back
        self._replica, self._memory = threading.local(), GradientMemory()

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        """Holds the probes in place. Each replica calls `begin` before its step."""
        optimizers = optimizers_of(self._model)
        inner = {id(each.inner_optimizer) for each in optimizers if _scales_loss(each)}
        probed: list[tuple[Any, str, Callable[..., Any]]] = [
            (each, "apply", self._apply) for each in optimizers if id(each) not in inner
        ]
        for metric in self._model.metrics:
            if tracks_loss(metric):
                probed.append((metric, "update_state", self._add_loss))
            elif not self._task.updates_metrics:
                probed.append((metric, "update_state", lambda *_, **__: None))
        layers = keras_private.layers_in(self._model)
        if not self._task.trains or inner:
            kernels = (each for each in layers if type(each) in _KERNEL_LAYERS)
            watched = (each for each in kernels if each.trainable or not self._task.trains)
            probed += [(each, "call", self._multiply) for each in watched]
        if self._is_compiled or self._replicas.is_accelerated:  # A CPU's own lookup raises.
            lookups = (each for each in layers if type(each).call is keras.layers.Embedding.call)
            probed += [(each, "call", self._look_up) for each in lookups]
        with contextlib.ExitStack() as stack:
            for owner, name, probe in probed:
                original, before = getattr(owner, name), vars(owner).get(name)
                stack.callback(_put_back, owner, name, before)
                vars(owner)[name] = functools.partial(probe, owner, original)
            yield

    def begin(self, weight: tf.Tensor) -> ProbeResults:
        """Returns where this replica's findings will go."""
        self._replica.findings = ProbeResults(weight)
        return self._replica.findings

    def _add_loss(
        self, mean: Any, update: Callable[..., Any], values: Any, *rest: Any, **named: Any
    ) -> Any:
        findings = self._replica.findings
        if findings.is_in_reach:
            loss = tf.cast(values, tf.float32)
            loss = loss if loss.shape.rank == 0 else tf.reduce_mean(loss)
            findings.losses[mean.name] = self._unless_idle(loss)
        return update(values, *rest, **named)

    def _multiply(
        self, _: Any, call: Callable[..., Any], inputs: Any, *rest: Any, **named: Any
    ) -> Any:
        findings, outputs = self._replica.findings, call(inputs, *rest, **named)
        if not (findings.is_in_reach and isinstance(inputs, tf.Tensor)):
            return outputs
        is_eager = tf.executing_eagerly()
        if inputs.dtype.is_floating and (is_eager or _comes_from_data(inputs, findings.covered)):
            findings.bad_inputs.append(self._unless_idle(~tf.reduce_all(tf.math.is_finite(inputs))))
        if not is_eager:
            findings.covered.add(outputs.op)
        return outputs

    def _unless_idle(self, value: tf.Tensor) -> tf.Tensor:
        """A replica with no samples runs on a copy, which must not be judged."""
        if self._replicas.total == 1:
            return value
        return tf.where(self._replica.findings.weight > 0, value, tf.zeros_like(value))

    def _look_up(self, layer: Any, call: Callable[..., Any], inputs: Any) -> Any:
        findings = self._replica.findings
        if findings.is_in_reach and isinstance(inputs, tf.Tensor):
            indices = tf.cast(inputs, tf.int64)
            strays = (indices >= layer.input_dim) | (indices < -layer.input_dim)
            findings.strays.append(tf.reduce_any(strays))
        return call(inputs)

    def _apply(
        self,
        optimizer: Any,
        apply: Callable[..., None],
        grads: Any,
        trainable_variables: Any = None,
    ) -> None:
        findings, grads = self._replica.findings, list(grads)
        findings.hides_overflow |= _scales_loss(optimizer)
        if self._task.applies and not optimizer.built and trainable_variables is not None:
            with keras.name_scope(optimizer.name, caller=optimizer):  # As `apply` would.
                optimizer.build(list(trainable_variables))
            optimizer.built = True
        if self._task.measures_gradients and findings.is_in_reach:
            self._measure(optimizer, grads, trainable_variables, findings)
        update = functools.partial(self._update, optimizer, apply, grads, trainable_variables)
        is_vouched_for = self._is_compiled and findings.known_finite and self._replicas.total == 1
        if self._task.applies and (self._holds_back or is_vouched_for):
            findings.deferred = optimizer, update
            if is_vouched_for and not self._replicas.is_accelerated:
                self._memory.hold(grads)
        elif self._task.applies:
            update()

    def _update(self, optimizer: Any, apply: Callable[..., None], grads: Any, weights: Any) -> None:
        if self._replicas.total > 1:
            weight = self._replica.findings.weight
            if _scales_loss(optimizer):
                # Keras decides on each replica alone, so an overflow on one is shown to all.
                own = tf.math.multiply_no_nan(_norm(grads, optimizer), weight)
                total = tf.distribute.get_replica_context().all_reduce("SUM", own)
                weight = tf.where(total < np.inf, weight, np.nan)
            grads = [scaled(gradient, weight) for gradient in grads]
        apply(grads, weights)

    def _measure(
        self, optimizer: Any, grads: list[Any], weights: Any, findings: ProbeResults
    ) -> None:
        inner = optimizer.inner_optimizer if _scales_loss(optimizer) else optimizer
        norm = _norm(grads, optimizer)
        if _scales_loss(optimizer):  # It skips a step whose gradients overflow, which is no fault.
            norm = tf.where(norm < np.inf, norm, 0.0)
        if not (inner.clipnorm or inner.global_clipnorm or inner.clipvalue):
            findings.gradients.append(norm)
        elif not self._task.applies:  # No weight will show that they are NaN.
            findings.updates.append(tf.where(tf.math.is_nan(norm), norm, 0.0))
        if self._is_predictable(inner, weights):
            findings.updates.append(norm * tf.cast(inner.learning_rate, tf.float32))
            # To test a weight's new value, XLA must keep the old one beside it. A test of the
            # gradient lets it update in place. Elsewhere a weight is cheap to test, and is named.
            vouched = (*weights, *optimizer.variables) if self._is_compiled else optimizer.variables
            if all(each.constraint is None and each.dtype != "float16" for each in weights):
                findings.known_finite |= {id(each.value) for each in vouched}

    def _is_predictable(self, optimizer: Any, weights: Any) -> bool:
        """Returns whether the norm of the gradients shows if the update will be finite."""
        is_plain = (
            type(self._model).train_step is keras.Model.train_step
            and isinstance(optimizer, _PREDICTABLE)
            and type(optimizer).update_step.__module__.startswith(("keras.", "tfrobust."))
            and getattr(optimizer, "epsilon", 1) > 0
            and not optimizer.clipvalue
        )
        if not is_plain or self._is_compiled:
            return is_plain
        is_clipped = optimizer.clipnorm or optimizer.global_clipnorm
        return not is_clipped and all(each.dtype == "float32" for each in weights)


def tracks_loss(metric: keras.metrics.Metric) -> bool:
    """Returns whether one of a model's `metrics` is the running mean of a loss."""
    return type(metric) is keras.metrics.Mean and "loss" in metric.name


def _comes_from_data(tensor: tf.Tensor, covered: set[tf.Operation]) -> bool:
    """Returns whether floats of the batch reach `tensor` by a way that is not yet `covered`."""
    found, open_ = False, [tensor]
    while open_:
        each = open_.pop()
        if each.dtype.is_floating and each.op not in covered:
            covered.add(each.op)
            found |= each.op.type == "Placeholder"
            open_ += each.op.inputs
    return found


def _norm(grads: list[Any], optimizer: Any) -> tf.Tensor:
    values = (each.values if isinstance(each, tf.IndexedSlices) else each for each in grads)
    dense = [tf.cast(each, tf.float32) for each in values if each is not None]
    groups = ([dense[number] for number in numbers] for numbers in alike(dense))
    floats = (tf.stack(group) if len(group) > 1 else group[0] for group in groups)
    norm = tf.sqrt(2 * tf.add_n([tf.nn.l2_loss(each) for each in floats] or [tf.zeros(())]))
    is_scaled = _scales_loss(optimizer) or optimizer.loss_scale_factor
    return norm / optimizer.scale_loss(tf.ones(())) if is_scaled else norm


def _scales_loss(optimizer: keras.optimizers.Optimizer) -> bool:
    return isinstance(optimizer, keras.optimizers.LossScaleOptimizer)


def _put_back(owner: Any, name: str, before: Any) -> None:
    del vars(owner)[name]
    if before is not None:
        vars(owner)[name] = before
