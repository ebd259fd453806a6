"""Takes the values of a run's variables, and gives them back to the right ones."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfrobust.core.training import keras_private
from tfrobust.core.training.checkpoint.description import Mismatch
from tfrobust.core.training.checkpoint.variable_names import SLOT, places_of
from tfrobust.core.training.variables import components, distinct, learned_variables

# For each place, the value on each replica, or the one that all share.
Values = dict[str, list[Any]]


def values_of(model: keras.Model, variables: Sequence[tf.Variable]) -> tuple[Values, Values]:
    """Returns the values that all replicas share, and then the others, as tensors on the host.

    On a CPU nothing is copied: a step that writes to a variable gives it new memory.
    """
    learned = {id(each) for each in learned_variables(model)}
    shared: Values = {}
    own: Values = {}
    with tf.device("CPU:0"):
        for place, variable in places_of(model, variables).items():
            is_shared = id(variable) in learned
            parts = components(variable)[: 1 if is_shared else None]
            (shared if is_shared else own)[place] = [tf.identity(part) for part in parts]
    return shared, own


def assign(model: keras.Model, variables: Sequence[tf.Variable], values: Values) -> bool:
    """Sets each variable to the value of its place. Returns whether the same are trained as then.

    Raises:
        Mismatch: Before any is set, if more differs than which weights have an optimizer's slots.
    """
    current = places_of(model, variables)
    for place in {**current, **values}:
        if place in current and place in values:
            shape = tuple(np.shape(values[place][0]))
            if not current[place].shape.is_compatible_with(shape):
                now = current[place].shape
                raise Mismatch(f"the shape of {place} was {shape}, and is now {now}")
        elif SLOT not in place:
            raise Mismatch(f"{place} is {'new' if place in current else 'gone'}")
    for place in current.keys() & values.keys():
        for replica, part in enumerate(components(current[place])):
            part.assign(values[place][replica % len(values[place])])
    return current.keys() == values.keys()


def from_version_1(
    model: keras.Model, variables: Sequence[tf.Variable], learned: list[Any], others: list[Any]
) -> Values:
    """Gives places to the two lists of format 1, whose order depends on which layers are frozen.

    Raises:
        Mismatch: If other layers may have been frozen then.
    """
    first = learned_variables(model)
    ordered = [*first, *distinct(variables, without=first)]
    if (len(learned), len(others)) != (len(first), len(ordered) - len(first)):
        raise Mismatch("other layers were frozen, or the model had other variables")
    stored = [*([value] for value in learned), *others]
    saved = {id(variable): values for variable, values in zip(ordered, stored, strict=True)}
    frozen = [each.value for each in _frozen_weights(model)]
    # Training leaves a frozen weight as it is, so one that holds its saved value is in its place.
    moved = [each for each in frozen if not np.array_equal(each.numpy(), saved[id(each)][0])]
    trained = {tuple(each.shape) for each in model.trainable_weights}
    if any(tuple(each.shape) in trained for each in moved):
        raise Mismatch(
            "they are of format 1, which does not say which layers were frozen, and the frozen "
            "ones do not hold the values that were saved"
        )
    return {place: saved[id(each)] for place, each in places_of(model, variables).items()}


def _frozen_weights(model: keras.Model) -> list[keras.Variable]:
    """Returns the weights that nothing changes. Moving statistics change, unless frozen too."""
    return [
        weight
        for layer in keras_private.layers_in(model)
        for weight in keras_private.own_variables(layer, seeds=False)
        if not weight.trainable and not (layer.trainable and "moving_" in weight.name)
    ]
