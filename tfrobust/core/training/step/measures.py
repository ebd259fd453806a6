"""The few numbers by which a step is judged: how they are traced, and how they are read.

A replica gives `COLUMNS` numbers for each step. After them come the numbers of its variables: how
far each moving statistic has changed, how large it is, and a sum of each variable, in which any
NaN or infinity shows. A step passes if none of them is above its limit.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfrobust.core.training.step.probes import ProbeResults

COMMITTED, BAD_INPUTS, BAD_INDICES, UPDATE, LOSS, GRADIENT = range(6)
COLUMNS = 6
FINITE = np.finfo(np.float32).max

# A rare class may be given a great weight on purpose. Past this, the weight is itself the fault.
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
        known_finite: Collection[int] = (),
    ) -> tf.Tensor:
        """Returns the numbers of one replica's variables."""
        changes = [total_of(tf.abs(after(each) - before(each))) for each in self.statistics]
        sizes = [total_of(tf.abs(after(each))) for each in self.statistics]
        sums = [0.0 if id(each) in known_finite else total_of(after(each)) for each in self.summed]
        return tf.convert_to_tensor([*changes, *sizes, *sums], tf.float32)

    def limits(self, spikes: np.ndarray | None, *, allows_nan: bool) -> np.ndarray:
        """Returns the limits of a step's numbers and then of its variables'.

        Args:
            spikes: The limits of the loss, the gradients and the change of each statistic.
            allows_nan: Whether the inputs may hold NaN.
        """
        count = len(self.statistics)
        limits = np.full(COLUMNS + 2 * count + len(self.summed), FINITE, np.float32)
        limits[BAD_INPUTS], limits[BAD_INDICES] = allows_nan, 0
        is_armed = spikes is not None and len(spikes) == 2 + count
        with np.errstate(over="ignore"):
            limits[LOSS : COLUMNS + count] = spikes if is_armed else np.inf
        limits[LOSS] = min(limits[LOSS], FINITE)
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


def loss_tallies(model: keras.Model) -> dict[str, tuple[tf.Tensor, tf.Tensor]]:
    """Returns the total and the count of each running mean of a loss, on this replica."""
    means = (each for each in model.metrics if type(each) is keras.metrics.Mean)
    return {
        each.name: (read(each.total.value), read(each.count.value))
        for each in means
        if "loss" in each.name
    }


def trace_step(
    data: Any, outputs: Any, findings: ProbeResults, before: dict[str, Any], after: dict[str, Any]
) -> list[tf.Tensor]:
    """Returns the numbers of one replica's step, from `BAD_INPUTS` on.

    `before` and `after` are its `loss_tallies`: a logged loss is the mean of the epoch so far.
    """
    own_losses = [
        tf.math.divide_no_nan(after[name][0] - before[name][0], after[name][1] - before[name][1])
        if name in before
        else value
        for name, value in losses_in(outputs).items()
    ]
    magnitudes = [total_of(tf.abs(each)) for each in own_losses]
    loss, gradient = _sum(magnitudes), _sum(findings.gradients)
    weights = tf.nest.flatten(data[2]) if isinstance(data, tuple) and len(data) == 3 else []
    if dense := [each for each in weights if isinstance(each, tf.Tensor) and each.dtype.is_numeric]:
        greatest = tf.reduce_max([tf.reduce_max(tf.cast(each, tf.float32)) for each in dense])
        scale = tf.where(greatest > 1, tf.minimum(greatest, _GREATEST_WEIGHT), 1.0)
        loss, gradient = loss / scale, gradient / scale
    # ReLU and max-pooling can swallow a NaN. Minus infinity is in common use as a mask.
    bad_inputs = [~tf.reduce_all(leaf < np.inf) for leaf in _inputs(data)]
    return [_any(bad_inputs), _any(findings.strays), _sum(findings.updates), loss, gradient]


def read(variable: tf.Variable) -> tf.Tensor:
    """Returns this replica's value, through the handle by which its step writes to it."""
    return tf.raw_ops.ReadVariableOp(resource=variable.handle, dtype=variable.dtype)


def total_of(values: Any) -> tf.Tensor:
    """Returns a sum in which any NaN or infinity shows."""
    values = tf.convert_to_tensor(values)
    if values.dtype != tf.float64:
        values = tf.cast(values, tf.float32)
    return tf.cast(tf.reduce_sum(values) if values.shape.rank != 0 else values, tf.float32)


def losses_in(outputs: Any) -> dict[str, tf.Tensor]:
    """Returns the losses among the logs of a step."""
    logs = outputs.items() if isinstance(outputs, dict) else ()
    return {name: value for name, value in logs if "loss" in name and is_float(value)}


def is_float(leaf: Any) -> bool:
    """Returns whether `leaf` is a dense tensor of floating-point numbers."""
    return isinstance(leaf, tf.Tensor) and leaf.dtype.is_floating


def _inputs(data: Any) -> list[tf.Tensor]:
    x = data[0] if isinstance(data, tuple) else data
    # A dict may carry small values, such as metadata, that the model never reads.
    least_rank = 3 if isinstance(x, dict) else 0
    leaves = tf.nest.flatten(x)
    return [leaf for leaf in leaves if is_float(leaf) and (leaf.shape.rank or 0) >= least_rank]


def _sum(values: list[tf.Tensor]) -> tf.Tensor:
    return tf.add_n(values) if values else tf.zeros(())


def _any(flags: list[tf.Tensor]) -> tf.Tensor:
    if not flags:
        return tf.zeros(())
    return tf.cast(flags[0] if len(flags) == 1 else tf.reduce_any(flags), tf.float32)
