"""Lowers the learning rate after a rewind, however it is set."""

from __future__ import annotations

from typing import Any

import keras
from keras.optimizers.schedules import LearningRateSchedule

from tfrobust.core.training import keras_private
from tfrobust.core.training.variables import optimizers_of


def rate_variables(model: keras.Model) -> list[keras.Variable]:
    """Returns the learning rates that are variables, and so can be set between steps."""
    rates = map(keras_private.rate_of, _inner_optimizers(model))
    return [rate for rate in rates if isinstance(rate, keras.Variable)]


class RateFactor:
    """The share of its own learning rate at which a run goes on.

    Attributes:
        value: 1, and half as much after each rewind.
    """

    def __init__(self, model: keras.Model) -> None:
        self.value = 1.0
        self._model = model
        self._held: list[float] = []

    def rates(self) -> list[float]:
        """Returns the value of each of `rate_variables`."""
        return [float(each.numpy()) for each in rate_variables(self._model)]

    def set(self, value: float, rates: list[float] | None = None) -> None:
        """Scales each schedule by `value`. The variables are given `rates`, or have them."""
        for optimizer in _inner_optimizers(self._model) if value != self.value else ():
            if not isinstance(rate := keras_private.rate_of(optimizer), keras.Variable):
                own = rate.schedule if isinstance(rate, ScaledSchedule) else rate
                optimizer.learning_rate = ScaledSchedule(own, value)
                self._model.make_train_function(force=True)
        for variable, rate in zip(rate_variables(self._model), rates or (), strict=False):
            variable.assign(rate)
        self.value, self._held = value, self.rates()

    def enforce(self) -> None:
        """Scales a rate that a callback has set back up. One that it derived from ours stands."""
        if self.value != 1:
            pairs = zip(self.rates(), self._held, strict=False)
            self.set(
                self.value, [new * self.value if new > 1.5 * old else new for new, old in pairs]
            )


@keras.saving.register_keras_serializable("tfrobust")
class ScaledSchedule(LearningRateSchedule):
    """A schedule, or a function of no argument, times a factor."""

    def __init__(self, schedule: Any, factor: float) -> None:
        self.schedule, self.factor = schedule, factor

    def __call__(self, step: Any) -> Any:
        takes_step = isinstance(self.schedule, LearningRateSchedule)
        return self.factor * (self.schedule(step) if takes_step else self.schedule())

    def get_config(self) -> dict[str, Any]:
        return {
            "schedule": keras.saving.serialize_keras_object(self.schedule),
            "factor": self.factor,
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> ScaledSchedule:
        return cls(keras.saving.deserialize_keras_object(config["schedule"]), config["factor"])


def _inner_optimizers(model: keras.Model) -> list[keras.optimizers.Optimizer]:
    inner = (getattr(each, "inner_optimizer", each) for each in optimizers_of(model))
    return list({id(each): each for each in inner}.values())
