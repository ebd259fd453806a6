"""Looks into a step as it is traced, at the gradients and indices that it does not return."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfrobust.core.training import keras_private
from tfrobust.core.training.distribute.replicas import Replicas, scaled
from tfrobust.core.training.variables import optimizers_of

# A finite gradient and rate give these a finite update.
_PREDICTABLE = (keras.optimizers.SGD, keras.optimizers.Adam, keras.optimizers.RMSprop)


@dataclasses.dataclass
class ProbeResults:
    """What the probes saw on one replica.

    Attributes:
        weight: The replica's weight.
        graph: Where the step is traced. A tensor of an inner branch or function cannot leave it.
        gradients: The norm of the gradients that each optimizer takes unclipped.
        updates: The norm times the learning rate, where that vouches for variables.
        vouched: The ids of the variables that stay finite if `updates` are.
        strays: For each lookup, whether an index was out of range.
    """

    weight: tf.Tensor
    graph: tf.Graph = dataclasses.field(default_factory=tf.compat.v1.get_default_graph)
    gradients: list[tf.Tensor] = dataclasses.field(default_factory=list)
    updates: list[tf.Tensor] = dataclasses.field(default_factory=list)
    known_finite: set[int] = dataclasses.field(default_factory=set)
    strays: list[tf.Tensor] = dataclasses.field(default_factory=list)

    @property
    def is_in_reach(self) -> bool:
        """Whether a tensor that is made now can be used at the end of the step."""
        return tf.executing_eagerly() or tf.compat.v1.get_default_graph() is self.graph


class Probes:
    """Stands in for each optimizer's `apply` and each `Embedding`'s `call`.

    Args:
        replicas: The model's replicas, by whose weights the gradients are scaled.
        applies: Whether the optimizers act. Without them, no worker waits for another.
        measures_gradients: Whether the norm of the gradients is taken.
        is_compiled: Whether the step runs under XLA.
    """

    def __init__(
        self, replicas: Replicas, *, applies: bool, measures_gradients: bool, is_compiled: bool
    ) -> None:
        self._replicas, self._model = replicas, replicas.model
        self._applies, self._measures_gradients = applies, measures_gradients
        self._is_compiled = is_compiled
        self._replica = threading.local()

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        """Holds the probes in place. Each replica calls `begin` before its step."""
        optimizers = optimizers_of(self._model)
        inner = {id(each.inner_optimizer) for each in optimizers if _scales_loss(each)}
        probed: list[tuple[Any, str, Callable[..., Any]]] = [
            (each, "apply", self._apply) for each in optimizers if id(each) not in inner
        ]
        if self._is_compiled or self._replicas.is_accelerated:  # A CPU's own lookup raises.
            layers = keras_private.layers_in(self._model)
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
        is_shared = self._applies and self._replicas.total > 1
        if self._measures_gradients and findings.is_in_reach:
            self._measure(optimizer, grads, trainable_variables, findings)
        if is_shared:
            weight = findings.weight
            if _scales_loss(optimizer):
                # Keras decides on each replica alone, so an overflow on one is shown to all.
                own = tf.math.multiply_no_nan(_norm(grads, optimizer), weight)
                total = tf.distribute.get_replica_context().all_reduce("SUM", own)
                weight = tf.where(total < np.inf, weight, np.nan)
            grads = [scaled(gradient, weight) for gradient in grads]
        if self._applies:
            apply(grads, trainable_variables)

    def _measure(
        self, optimizer: Any, grads: list[Any], weights: Any, findings: ProbeResults
    ) -> None:
        inner = optimizer.inner_optimizer if _scales_loss(optimizer) else optimizer
        norm = _norm(grads, optimizer)
        if _scales_loss(optimizer):  # It skips a step whose gradients overflow, which is no fault.
            norm = tf.where(norm < np.inf, norm, 0.0)
        if not (inner.clipnorm or inner.global_clipnorm or inner.clipvalue):
            findings.gradients.append(norm)
        # To test a weight's new value, XLA must keep the old one beside it. A test of the gradient
        # lets it update in place, which takes half the memory.
        if (
            self._is_compiled
            and type(self._model).train_step is keras.Model.train_step
            and isinstance(inner, _PREDICTABLE)
            and type(inner).update_step.__module__.startswith(("keras.", "tfrobust."))
            and getattr(inner, "epsilon", 1) > 0
            and not inner.clipvalue
        ):
            findings.updates.append(norm * tf.cast(inner.learning_rate, tf.float32))
            plain = [
                each for each in weights if each.constraint is None and each.dtype != "float16"
            ]
            if len(plain) == len(weights):
                findings.known_finite |= {id(each.value) for each in (*plain, *optimizer.variables)}


def _norm(grads: list[Any], optimizer: Any) -> tf.Tensor:
    values = (each.values if isinstance(each, tf.IndexedSlices) else each for each in grads)
    floats = (tf.cast(each, tf.float32) for each in values if each is not None)
    norm = tf.sqrt(2 * tf.add_n([tf.nn.l2_loss(each) for each in floats] or [tf.zeros(())]))
    is_scaled = _scales_loss(optimizer) or optimizer.loss_scale_factor
    return norm / optimizer.scale_loss(tf.ones(())) if is_scaled else norm


def _scales_loss(optimizer: keras.optimizers.Optimizer) -> bool:
    return isinstance(optimizer, keras.optimizers.LossScaleOptimizer)


def _put_back(owner: Any, name: str, before: Any) -> None:
    del vars(owner)[name]
    if before is not None:
        vars(owner)[name] = before
