"""Names each variable by its place in the model, which freezing a layer does not change."""

from __future__ import annotations

import collections
import itertools
import re
from collections.abc import Iterable, Iterator
from typing import Any

import keras
import tensorflow as tf

from tfrobust.core.training import keras_private
from tfrobust.core.training.variables import optimizers_of

SLOT = " for "
_NUMBERED = re.compile(r"(variable)_(\d+)")


def places_of(model: keras.Model, variables: Iterable[tf.Variable]) -> dict[str, tf.Variable]:
    """Returns `variables` by their places, such as `kernel 0 of layer 2.1`.

    An optimizer's slot is named after the weight that it is for. A variable that Keras does not
    track has only the order in which the step uses it.
    """
    places: dict[int, str] = {}
    for subject, layer in _layers(model, "layer ", set()):
        _name(places, keras_private.own_variables(layer), subject)
    for number, optimizer in enumerate(optimizers_of(model)):
        _name_slots(places, optimizer, f"optimizer {number}")
        _name(places, optimizer.variables, f"optimizer {number}")
    for number, metric in enumerate(model.metrics):
        _name(places, metric.variables, f"metric {number}")
    loose = (f"untracked variable {number}" for number in itertools.count())
    return {places.get(id(each)) or next(loose): each for each in variables}


def _layers(layer: keras.Layer, place: str, seen: set[int]) -> Iterator[tuple[str, keras.Layer]]:
    seen.add(id(layer))
    yield place.rstrip(". "), layer
    inner = keras_private.sublayers(layer)
    for number, each in enumerate(x for x in inner if not isinstance(x, keras.layers.InputLayer)):
        if id(each) not in seen:
            yield from _layers(each, f"{place}{number}.", seen)


def _name(places: dict[int, str], variables: Iterable[keras.Variable], subject: str) -> None:
    """Names those that have no name yet. Keras's own numbers only give the order of creation."""

    def name_and_age(variable: keras.Variable) -> tuple[str, int]:
        match = _NUMBERED.fullmatch(variable.name)
        return (match[1], int(match[2])) if match else (variable.name, 0)

    counts: collections.Counter[str] = collections.Counter()
    for variable in sorted(variables, key=name_and_age):
        if id(variable.value) not in places:
            name = name_and_age(variable)[0]
            places[id(variable.value)] = f"{name} {counts[name]} of {subject}"
            counts[name] += 1


def _name_slots(places: dict[int, str], optimizer: Any, subject: str) -> None:
    """A slot's name is its weight's path and then its kind, such as `dense_kernel_momentum`."""
    weights = collections.defaultdict(list)
    for weight in keras_private.optimized_variables(optimizer):
        if isinstance(weight, keras.Variable) and id(weight.value) in places:
            weights[weight.path.replace("/", "_")].append(places[id(weight.value)])
    counts: collections.Counter[str] = collections.Counter()
    for slot in optimizer.variables:
        path = slot.name.rpartition("_")[0]
        while path and path not in weights:
            path = path.rpartition("_")[0]
        if counts[slot.name] < len(weights.get(path, ())):
            kind, weight = slot.name[len(path) + 1 :], weights[path][counts[slot.name]]
            places.setdefault(id(slot.value), f"{kind} of {subject}{SLOT}{weight}")
            counts[slot.name] += 1
