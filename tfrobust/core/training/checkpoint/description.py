"""What must be the same for a checkpoint to belong to a run."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import keras

from tfrobust.core.training.variables import optimizers_of

# Names are numbered by the process, and the others change in the course of a run.
_UNSTABLE = frozenset({"name", "seed", "trainable", "learning_rate", "shared_object_id"})
_DIFFERENCES_SHOWN = 3
FIRST_RATE = "the first learning rate"


class Mismatch(Exception):
    """A checkpoint is of another run. The message says what differs."""


def describe(model: keras.Model, settings: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the model's layers, loss and optimizers, and `settings`, as flat JSON values."""
    layers = list(_layers(model))
    description = {"the number of layers": len(layers), **settings}
    for number, layer in enumerate(layers):
        description.update(_settings_of(f"layer {number}", layer))
    for number, optimizer in enumerate(optimizers_of(model)):
        description.update(_settings_of(f"optimizer {number}", optimizer))
    for number, loss in enumerate(keras.tree.flatten(model.loss)):
        if isinstance(loss, keras.losses.Loss):
            description.update(_settings_of(f"loss {number}", loss))
        else:
            description[f"loss {number}"] = getattr(loss, "__name__", loss and str(loss)[:40])
    optimizer = model.optimizer
    if optimizer is not None and optimizer.iterations.numpy() == 0:
        description[FIRST_RATE] = float(keras.ops.convert_to_numpy(optimizer.learning_rate))
    return description


def differences(saved: Mapping[str, Any], current: Mapping[str, Any]) -> str:
    """Returns the first differences between two descriptions, in words."""
    # Another Keras version may add or drop settings, so only those in both are compared.
    found = [
        f"{name} was {saved[name]}, and is now {current[name]}"
        for name in saved
        if name in current and saved[name] != current[name]
    ]
    return "; ".join(found[:_DIFFERENCES_SHOWN])


def _layers(model: keras.Model) -> Iterator[keras.Layer]:
    for layer in model.layers:
        if isinstance(layer, keras.Model):
            yield from _layers(layer)
        elif not isinstance(layer, keras.layers.InputLayer):
            yield layer


def _settings_of(subject: str, configurable: Any) -> dict[str, Any]:
    settings: dict[str, Any] = {subject: type(configurable).__name__}
    try:
        config = configurable.get_config()
    except NotImplementedError:
        return settings
    for name, value in config.items():
        if name not in _UNSTABLE and _is_plain(value):
            settings[f"{name} of {subject}"] = repr(
                list(value) if isinstance(value, tuple) else value
            )
    return settings


def _is_plain(value: Any) -> bool:
    if isinstance(value, (list, tuple)):
        return all(map(_is_plain, value))
    return value is None or isinstance(value, (bool, int, float, str))
