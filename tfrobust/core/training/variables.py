"""Finds every variable that a step can change."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import keras
import tensorflow as tf


def optimizers_of(model: keras.Model) -> list[keras.optimizers.Optimizer]:
    """Returns the optimizers that a model, or a model inside it, holds as attributes."""
    found = [value for value in _attributes(model) if isinstance(value, keras.optimizers.Optimizer)]
    return list({id(optimizer): optimizer for optimizer in found}.values())


def learned_variables(model: keras.Model) -> list[tf.Variable]:
    """Returns the variables that only an optimizer changes, which are equal on all replicas."""
    slots = [variable for optimizer in optimizers_of(model) for variable in optimizer.variables]
    return distinct([*model.trainable_variables, *slots])


def all_variables(model: keras.Model) -> list[tf.Variable]:
    """Returns weights, seeds, optimizer state and metrics, in an order that a restart repeats."""
    slots = [variable for optimizer in optimizers_of(model) for variable in optimizer.variables]
    loose = [value for value in _attributes(model) if isinstance(value, tf.Variable)]
    return distinct([*model.variables, *slots, *model.metrics_variables, *loose])


def metric_variables(model: keras.Model) -> list[tf.Variable]:
    """Returns the variables of every metric, also of one that `model.metrics` does not list."""
    held = (value for value in _attributes(model) if isinstance(value, keras.metrics.Metric))
    return distinct([*model.metrics_variables, *(v for each in held for v in each.variables)])


def moving_statistics(model: keras.Model) -> list[tf.Variable]:
    """Returns the weights that a forward pass changes, such as those of batch normalisation."""
    weights = model.non_trainable_weights
    return distinct(each for each in weights if "moving_" in each.name and "float" in each.dtype)


def captured_variables(function: Any) -> list[tf.Variable]:
    """Returns the variables that a traced function uses, wherever they are kept."""
    owners = {id(part.handle): each for each in function.variables for part in components(each)}
    return distinct(owners[id(each)] for each in function.captured_inputs if id(each) in owners)


def components(variable: tf.Variable) -> tuple[tf.Variable, ...]:
    """Returns a variable's copy on each replica of this worker."""
    if isinstance(variable, tf.distribute.DistributedValues):
        return variable.distribute_strategy.experimental_local_results(variable)
    return (variable,)


def distinct(variables: Iterable[Any], *, without: Iterable[tf.Variable] = ()) -> list[tf.Variable]:
    """Returns the TensorFlow variables behind `variables`, each once."""
    seen = {id(part) for variable in without for part in components(variable)}
    result = []
    for variable in variables:
        variable = variable.value if isinstance(variable, keras.Variable) else variable
        parts = {id(part) for part in components(variable)}
        if not parts & seen:
            seen |= parts
            result.append(variable)
    return result


def _attributes(model: keras.Model) -> Iterator[Any]:
    for value in list(vars(model).values()):
        if isinstance(value, dict):
            yield from value.values()
        elif isinstance(value, (list, tuple)):
            yield from value
        else:
            yield value
    for layer in model.layers:
        if isinstance(layer, keras.Model):
            yield from _attributes(layer)
