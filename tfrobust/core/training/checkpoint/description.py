"""What must be the same for a checkpoint to belong to a run."""

from __future__ import annotations

import functools
import inspect
import re
from collections.abc import Iterator, Mapping
from typing import Any

import keras

from tfrobust.core.training import keras_private
from tfrobust.core.training.lowered_rate import RateFactor, ScaledSchedule
from tfrobust.core.training.variables import optimizers_of

# Names are numbered by the process, and the others change in the course of a run.
_UNSTABLE = frozenset(
    {"name", "seed", "trainable", "learning_rate", "shared_object_id"}
    | {"build_input_shape", "layers", "input_layers", "output_layers"}
)
_LENGTH_OF_A_RUN = re.compile("steps|epochs|boundaries")  # It grows with `epochs`.
_DIFFERENCES_SHOWN = 3
_SCHEDULE = "the schedule of optimizer"
_FIRST_STEP = "the optimizer's steps before the run"
FIRST_RATE = "the first learning rate"
FIRST_RATES = "the list of first learning rates"
_START = (_FIRST_STEP, FIRST_RATE, FIRST_RATES)


class Mismatch(Exception):
    """A checkpoint is of another run. The message says what differs."""


def describe(model: keras.Model, settings: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the model's layers, loss and optimizers, and `settings`, as flat JSON values."""
    layers, seen = list(_layers(model)), {id(model)}
    description = {"the number of layers": len(layers), **settings}
    for number, layer in enumerate(layers):
        for subject, part in _with_parts(f"layer {number}", layer, seen):
            description |= _settings_of(subject, part)
            description |= _flattened(subject, {"activity_regularizer": part.activity_regularizer})
    if not isinstance(model, keras.Sequential | keras.Function):
        description |= _numbers_in("the model", _config_of(model))
    for number, optimizer in enumerate(optimizers_of(model)):
        description |= _settings_of(f"optimizer {number}", optimizer)
        description |= _schedule_of(f"{_SCHEDULE} {number}", optimizer)
    for number, loss in enumerate(keras.tree.flatten(model.loss)):
        description |= _loss(f"loss {number}", loss)
    weights = keras.tree.flatten(keras_private.loss_weights(model))
    description["loss_weights"] = repr(
        [each and float(each) for each in weights if _is_plain(each)]
    )
    if (optimizer := model.optimizer) is not None:
        description[_FIRST_STEP] = int(optimizer.iterations.numpy())
        description[FIRST_RATE] = float(keras.ops.convert_to_numpy(optimizer.learning_rate))
    if len(rates := RateFactor(model).rates()) > 1:
        description[FIRST_RATES] = rates
    return description


def differences(saved: Mapping[str, Any], current: Mapping[str, Any], *, rates: bool = True) -> str:
    """Returns the first differences between two descriptions, in words.

    Args:
        rates: Whether learning rates and their schedules count.
    """
    ignored = (_FIRST_STEP,) if rates and starts_alike(saved, current) else _START
    # Another Keras version may add or drop settings, so only those in both are compared.
    found = [
        f"{name} was {saved[name]}, and is now {current[name]}"
        for name in saved
        if name in current and saved[name] != current[name]
        if name not in ignored and (rates or _SCHEDULE not in name)
    ]
    return "; ".join(found[:_DIFFERENCES_SHOWN])


def carried_over(saved: Mapping[str, Any], current: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the description of a run that goes on, which still says how it began."""
    start = current if starts_alike(saved, current) else saved
    later = {name: value for name, value in {**saved, **current}.items() if name not in _START}
    return later | {name: start[name] for name in _START if name in start}


def starts_alike(saved: Mapping[str, Any], current: Mapping[str, Any]) -> bool:
    """Returns whether the optimizer is new or as the run found it, and not from within the run."""
    return current.get(_FIRST_STEP, 0) in (0, saved.get(_FIRST_STEP))


def _layers(model: keras.Model) -> Iterator[keras.Layer]:
    for layer in model.layers:
        if isinstance(layer, keras.Model):
            yield from _layers(layer)
        elif not isinstance(layer, keras.layers.InputLayer):
            yield layer


def _with_parts(
    subject: str, layer: keras.Layer, seen: set[int]
) -> Iterator[tuple[str, keras.Layer]]:
    """Yields a layer, and those inside it, whose settings its own need not show."""
    seen.add(id(layer))
    yield subject, layer
    is_model = isinstance(layer, keras.Model)
    for number, part in enumerate(_layers(layer) if is_model else keras_private.sublayers(layer)):
        if id(part) not in seen:
            yield from _with_parts(f"{subject}.{number}", part, seen)


def _numbers_in(subject: str, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the numbers that something was made with. Its texts may be paths, which move."""
    numbers = {
        name: value
        for name, value in arguments.items()
        if _is_plain(value) and not _LENGTH_OF_A_RUN.search(name)
        if not any(isinstance(each, str) for each in keras.tree.flatten(value))
    }
    return _flattened(subject, numbers)


def _schedule_of(subject: str, optimizer: keras.optimizers.Optimizer) -> dict[str, Any]:
    rate = keras_private.rate_of(getattr(optimizer, "inner_optimizer", optimizer))
    rate = rate.schedule if isinstance(rate, ScaledSchedule) else rate
    if not isinstance(rate, keras.optimizers.schedules.LearningRateSchedule):
        return {subject: "none"}
    return {subject: type(rate).__name__} | _numbers_in(subject, _config_of(rate))


def _loss(subject: str, loss: Any) -> dict[str, Any]:
    if isinstance(loss, keras.losses.Loss):
        return _settings_of(subject, loss)
    if isinstance(loss, functools.partial):
        return _loss(f"the function of {subject}", loss.func) | _flattened(subject, loss.keywords)
    if hasattr(loss, "__name__"):
        given = inspect.getclosurevars(loss).nonlocals if inspect.isfunction(loss) else {}
        return {subject: loss.__name__} | _numbers_in(subject, given)
    return {subject: loss} if _is_plain(loss) else {f"the class of {subject}": type(loss).__name__}


def _settings_of(subject: str, configurable: Any) -> dict[str, Any]:
    return {subject: type(configurable).__name__} | _flattened(subject, _config_of(configurable))


def _config_of(configurable: Any) -> dict[str, Any]:
    try:
        return configurable.get_config()
    except (NotImplementedError, TypeError):  # The second, for what Keras cannot serialize.
        return {}


def _flattened(subject: str, config: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the plain values of a configuration, with those of objects such as regularizers."""
    settings = {}
    for name, value in config.items():
        inner = f"{name} of {subject}"
        if name in _UNSTABLE:
            continue
        if isinstance(value, keras.Regularizer):
            value = keras.regularizers.serialize(value)
        if _is_plain(value):
            settings[inner] = repr(list(value) if isinstance(value, tuple) else value)
        elif isinstance(value, dict) and "class_name" in value and name != "dtype":
            kind, own = value["class_name"], value.get("config")
            settings[inner] = repr(own if kind == "function" else kind)
            # Initial values may come from the data, and Keras's own wrappers hold code and paths.
            if isinstance(own, dict) and not ("initializer" in name or kind.startswith("__")):
                settings |= _flattened(inner, own)
    return settings


def _is_plain(value: Any) -> bool:
    if isinstance(value, (list, tuple)):
        return all(map(_is_plain, value))
    return value is None or isinstance(value, (bool, int, float, str))
