"""Tests a step's loss, variables and inputs for NaN and infinity."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfrobust.training.step.transaction import total_of


def quick_test(sums: list[tf.Tensor], outputs: Any, parts: list[Any]) -> tf.Tensor:
    """Returns one flag, which is false if `cause` may find something. Traced."""
    totals = [*sums, *(total_of(loss) for loss in _losses(outputs).values())]
    totals += [total_of(leaf) for part in parts for leaf in _inputs(part)]
    return tf.math.is_finite(tf.add_n(totals)) if totals else tf.constant(True)


def cause(
    variable: str | None, outputs: Any, parts: list[Any], expects_nan: Callable[[], bool]
) -> str | None:
    """Returns what is non-finite after a step, or `None` if the step may stand.

    Args:
        variable: The name of a variable that has become non-finite, if one has.
        outputs: What the step returned.
        parts: Each replica's data.
        expects_nan: Returns whether the model deals with such inputs itself.
    """
    losses = [(name, np.sum(loss)) for name, loss in _losses(outputs).items()]
    found = [f"the {name} is {value}" for name, value in losses if not np.isfinite(value)]
    if not found and variable is not None:
        found = [f"the variable {variable} became NaN or infinite"]
    if found:
        return found[0] + (
            ", and the data holds NaN or infinity" if holds_non_finite(parts) else ""
        )
    # ReLU and max-pooling can swallow a NaN. Minus infinity is in common use as a mask.
    inputs = (np.asarray(leaf) for part in parts for leaf in _inputs(part))
    if any((~(leaf < np.inf)).any() for leaf in inputs):
        return None if expects_nan() else "the inputs hold NaN or infinity"
    return None


def loss_overflowed(outputs: Any) -> bool:
    """Returns whether a loss is infinite."""
    return any(np.isinf(loss).any() for loss in _losses(outputs).values())


def tests_for_nan(graph: tf.Graph, optimizers: Sequence[keras.optimizers.Optimizer]) -> bool:
    """Returns whether a step looks for NaN or infinity, other than in its optimizers."""
    tests = {"IsNan", "IsInf", "IsFinite"}
    if any(
        isinstance(each, keras.optimizers.LossScaleOptimizer) or each.global_clipnorm
        for each in optimizers
    ):
        tests.remove("IsFinite")
    definition = graph.as_graph_def()
    inner = (node for function in definition.library.function for node in function.node_def)
    return any(node.op in tests for node in [*definition.node, *inner])


def holds_non_finite(nested: Any) -> bool:
    """Returns whether any floating-point value in nested tensors is NaN or infinite."""
    leaves = tf.nest.flatten(nested, expand_composites=True)
    return any(_is_float(leaf) and not np.isfinite(leaf).all() for leaf in leaves)


def are_broken(outputs: Any) -> bool:
    """Returns whether outputs are not finite. Minus infinity may mask some of a row's logits."""
    leaves = tf.nest.flatten(outputs, expand_composites=True)
    arrays = (np.asarray(leaf) for leaf in leaves if _is_float(leaf))
    peaks = (each.max(-1) if each.ndim > 1 else each for each in arrays if each.size)
    return any(not np.isfinite(each).all() for each in peaks)


def _losses(outputs: Any) -> dict[str, tf.Tensor]:
    if not isinstance(outputs, dict):
        return {}
    return {name: value for name, value in outputs.items() if "loss" in name and _is_float(value)}


def _inputs(data: Any) -> list[tf.Tensor]:
    x = data[0] if isinstance(data, tuple) else data
    # A dict may carry small values, such as metadata, that the model never reads.
    least_rank = 3 if isinstance(x, dict) else 0
    leaves = tf.nest.flatten(x)
    return [leaf for leaf in leaves if _is_float(leaf) and (leaf.shape.rank or 0) >= least_rank]


def _is_float(leaf: Any) -> bool:
    return isinstance(leaf, tf.Tensor) and leaf.dtype.is_floating
