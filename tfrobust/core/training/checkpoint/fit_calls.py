"""Tells a script's later stage, which goes on with the same model, from another run."""

from __future__ import annotations

import dataclasses
from typing import Any

import keras

from tfrobust.core.training import keras_private
from tfrobust.core.training.checkpoint import description
from tfrobust.core.training.checkpoint.data_record import DataRecord, Stored
from tfrobust.core.training.lowered_rate import RateFactor

_ATTRIBUTE = "_tfrobust_stage"


@dataclasses.dataclass
class FitCall:
    """One call's share of a checkpoint folder. Its layers remember how the call left them.

    Attributes:
        settings: Its description.
        number: Its place among the stages of the script, from 1.
        steps_before: The steps of each stage before it.
        steps: Its own, once it has ended.
        frozen: Which layers were frozen as it was left.
        rates: The learning rates as it was left, if this process has run it.
        data: What is known of the samples that it ran on.
    """

    location: str
    settings: dict[str, Any]
    number: int = 1
    steps_before: list[int] = dataclasses.field(default_factory=list)
    steps: int | None = None
    frozen: list[bool] = dataclasses.field(default_factory=list)
    rates: list[float] | None = None
    data: Stored | None = None

    @classmethod
    def of(
        cls, model: keras.Model, location: str, settings: dict[str, Any], data: DataRecord
    ) -> FitCall:
        """Returns the stage of a call. It is a new one if the model is now trained otherwise."""
        layers = keras_private.layers_in(model)
        found = (vars(layer).get(_ATTRIBUTE) for layer in layers)
        earlier = [each for each in found if each is not None and each.location == location]
        if not earlier:
            return cls(location, settings)
        last = max(earlier, key=lambda each: each.number)
        if last.steps is None:  # It was interrupted, and its checkpoints say what may change.
            return dataclasses.replace(last, settings=settings)
        if (
            last.frozen != _frozen(model)
            or last.is_rate_changed(model)
            or description.differences(last.settings, settings)
            or data.difference(last.data, has_ended=True)
        ):
            return cls(location, settings, last.number + 1, [*last.steps_before, last.steps])
        return last

    def is_rate_changed(self, model: keras.Model) -> bool:
        """Returns whether the script has set a learning rate since the stage was left."""
        is_used = model.optimizer is not None and model.optimizer.iterations.numpy() > 0
        return bool(is_used) and self.rates not in (None, RateFactor(model).rates())

    def leave(self, model: keras.Model, settings: dict[str, Any], data: Stored) -> None:
        """Leaves it with the layers, where the next call finds it even in another model."""
        self.settings, self.data = settings, data
        self.frozen, self.rates = _frozen(model), RateFactor(model).rates()
        for layer in keras_private.layers_in(model):
            vars(layer)[_ATTRIBUTE] = self


def _frozen(model: keras.Model) -> list[bool]:
    return [not layer.trainable for layer in keras_private.layers_in(model)]
