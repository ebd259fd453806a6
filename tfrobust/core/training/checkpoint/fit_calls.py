"""Tells a script's later stage, which goes on with the same model, from another run."""

from __future__ import annotations

import dataclasses
from typing import Any

import keras

from tfrobust.core.training import keras_private
from tfrobust.core.training.checkpoint import description

_ATTRIBUTE = "_tfrobust_stage"


@dataclasses.dataclass
class FitCall:
    """One call's share of a checkpoint folder. Its layers remember it once it has ended.

    Attributes:
        settings: Its description.
        number: Its place among the stages of the script, from 1.
        steps_before: The steps of each stage before it.
        steps: Its own.
        frozen: Which layers were frozen as it ended.
    """

    location: str
    settings: dict[str, Any]
    number: int = 1
    steps_before: list[int] = dataclasses.field(default_factory=list)
    steps: int = 0
    frozen: list[bool] = dataclasses.field(default_factory=list)

    @classmethod
    def of(cls, model: keras.Model, location: str, settings: dict[str, Any]) -> FitCall:
        """Returns the stage of a call. It is a new one if the model is now trained otherwise."""
        layers = keras_private.layers_in(model)
        found = (vars(layer).get(_ATTRIBUTE) for layer in layers)
        ended = [each for each in found if each is not None and each.location == location]
        if not ended:
            return cls(location, settings)
        last = max(ended, key=lambda each: each.number)
        if last.frozen == _frozen(model) and not description.differences(last.settings, settings):
            return last
        return cls(location, settings, last.number + 1, [*last.steps_before, last.steps])

    def end(self, model: keras.Model, steps: int) -> None:
        """Leaves it with the layers, where the next call finds it even in another model."""
        self.steps, self.frozen = steps, _frozen(model)
        for layer in keras_private.layers_in(model):
            vars(layer)[_ATTRIBUTE] = self


def _frozen(model: keras.Model) -> list[bool]:
    return [not layer.trainable for layer in keras_private.layers_in(model)]
