"""The few numbers by which a step is judged: how they are traced, and how they are read.

A replica gives `COLUMNS` numbers for each step. After them come the numbers of its variables: how
far each moving statistic has changed, how large it is, and a sum of each variable, in which any
NaN or infinity shows. A step passes if none of them is above its limit.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfrobust.core.training.step.probes import ProbeResults
from tfrobust.core.training.step.totals import total_of, totals_of

COMMITTED, BAD_INPUTS, BAD_INDICES, NAN_LOSS, UPDATE, LOSS, GRADIENT = range(7)
COLUMNS = 7
FINITE = np.finfo(np.float32).max

# A rare class may be given a great weight on purpose. Past this, the weight can make a spike.
_GREATEST_WEIGHT = 1e4


@dataclasses.dataclass(frozen=True)
class MeasuredVariables:
    """Which variables are measured.

    Attributes:
        statistics: The moving statistics, whose change can be a spike.
        summed: The variables that have to stay finite.
    """

    statistics: Sequence[tf.Variable]
    summed: Sequence[tf.Variable]

    def trace(
        self,
        before: Callable[[tf.Variable], Any],
        after: Callable[[tf.Variable], Any],
    ) -> tf.Tensor:
        """Returns the numbers of one replica's variables."""
        values = [after(each) for each in self.statistics]
        changes = [(new, before(each)) for new, each in zip(values, self.statistics, strict=True)]
        parts = [
            totals_of(lambda new, old: tf.abs(new - old), changes),
            totals_of(tf.abs, [(each,) for each in values]),
            totals_of(lambda each: each, [(after(each),) for each in self.summed]),
        ]
        return tf.concat(parts, 0)

    def limits(self, spikes: np.ndarray | None, *, lenient: bool) -> np.ndarray:
        """Returns the limits of a step's numbers and then of its variables'.

        Args:
            spikes: The limits of the loss, the gradients and the change of each statistic.
            lenient: Whether the step passes whatever its inputs and its loss are.
        """
        count = len(self.statistics)
        limits = np.full(COLUMNS + 2 * count + len(self.summed), FINITE, np.float32)
        limits[BAD_INPUTS], limits[BAD_INDICES], limits[NAN_LOSS] = lenient, 0, lenient
        is_armed = not lenient and spikes is not None and len(spikes) == 2 + count
        with np.errstate(over="ignore"):
            limits[LOSS : COLUMNS + count] = spikes if is_armed else np.inf
        limits[LOSS] = np.inf if lenient else min(limits[LOSS], FINITE)
        return limits


class StepMeasures:
    """The numbers of one call, on the host. Each is the greatest over the replicas.

    Attributes:
        steps: A row for each step.
        variables: Those of the variables, after the last.
    """

    def __init__(self, fetched: np.ndarray, count: int, layout: MeasuredVariables) -> None:
        numbers = np.abs(fetched).max(axis=0)
        self.layout = layout
        self.steps = numbers[: count * COLUMNS].reshape(count, COLUMNS)
        self.variables = numbers[count * COLUMNS :]

    @property
    def greatest(self) -> np.ndarray:
        """The numbers in the order of `MeasuredVariables.limits`, each at its greatest."""
        return np.concatenate([self.steps.max(axis=0), self.variables])

    @property
    def changes_and_sizes(self) -> np.ndarray:
        """Two rows: how far each moving statistic has changed, and how large it is."""
        return self.variables[: 2 * len(self.layout.statistics)].reshape(2, -1)

    def broken_variable(self) -> tf.Variable | None:
        """Returns a variable that has become NaN or infinite."""
        sums = self.variables[2 * len(self.layout.statistics) :]
        broken = np.flatnonzero(~np.isfinite(sums))
        return self.layout.summed[broken[0]] if len(broken) else None


def trace_step(data: Any, logged: dict[str, tf.Tensor], findings: ProbeResults) -> list[tf.Tensor]:
    """Returns the numbers of one replica's step, from `BAD_INPUTS` on.

    A `logged` loss may be the mean of the epoch so far, so what the probes saw comes first.
    """
    losses = [findings.losses.get(name, value) for name, value in logged.items()]
    loss, gradient = _sum([total_of(tf.abs(each)) for each in losses]), _sum(findings.gradients)
    is_nan = tf.math.is_nan(loss)
    if not findings.hides_overflow:  # A NaN loss then has a column of its own, and is no spike.
        loss = tf.where(is_nan, 0.0, loss)
    weights = tf.nest.flatten(data[2]) if isinstance(data, tuple) and len(data) == 3 else []
    if dense := [each for each in weights if isinstance(each, tf.Tensor) and each.dtype.is_numeric]:
        greatest = tf.reduce_max([tf.reduce_max(tf.cast(each, tf.float32)) for each in dense])
        scale = tf.where(greatest > 1, tf.minimum(greatest, _GREATEST_WEIGHT), 1.0)
        loss, gradient = loss / scale, gradient / scale
    flags = _any(findings.bad_inputs), _any(findings.strays), _any([is_nan])
    return [*flags, _sum(findings.updates), loss, gradient]


def read(variable: tf.Variable) -> tf.Tensor:
    """Returns this replica's value, through the handle by which its step writes to it."""
    return tf.raw_ops.ReadVariableOp(resource=variable.handle, dtype=variable.dtype)


def losses_in(outputs: Any, model: keras.Model) -> dict[str, tf.Tensor]:
    """Returns the losses among the logs of a step. A metric is none, whatever it is called."""
    logs = outputs if isinstance(outputs, dict) else {}
    compiled = {each.name for group in model.metrics for each in getattr(group, "metrics", ())}
    names = ["loss"] if "loss" in logs else logs.keys() - compiled
    return {name: logs[name] for name in sorted(names) if "loss" in name and is_float(logs[name])}


def is_float(leaf: Any) -> bool:
    """Returns whether `leaf` is a dense tensor of floating-point numbers."""
    return isinstance(leaf, tf.Tensor) and leaf.dtype.is_floating


def _sum(values: list[tf.Tensor]) -> tf.Tensor:
    return tf.add_n(values) if values else tf.zeros(())


def _any(flags: list[tf.Tensor]) -> tf.Tensor:
    if not flags:
        return tf.zeros(())
    return tf.cast(flags[0] if len(flags) == 1 else tf.reduce_any(flags), tf.float32)
