"""The learning rates at which a resumed run goes on, where the script has chosen others."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import keras

from tfrobust.core.training.checkpoint import description
from tfrobust.core.training.checkpoint.fit_calls import FitCall
from tfrobust.core.training.lowered_rate import RateFactor

Choice = Callable[[list[float]], list[float]]


def choice_of_rates(
    model: keras.Model, stage: FitCall, then: Mapping[str, Any], now: Mapping[str, Any]
) -> Choice:
    """Returns a function from the saved rates to those to go on at. Call it before a restore.

    Args:
        then: The description in the checkpoint.
        now: That of this call.
    """
    given = RateFactor(model).rates()
    if stage.is_rate_changed(model):
        return lambda saved: given
    if description.starts_alike(then, now):  # They may differ after a divergence.
        firsts = zip(*map(_first_rates, (then, now)), strict=False)
        factors = [new / old if old else 1.0 for old, new in firsts] or [1.0]
        factors += factors[-1:] * len(given)
        return lambda saved: [rate * factor for rate, factor in zip(saved, factors, strict=False)]
    if stage.rates is None:
        # The model was loaded from an earlier point of the run, where a rate is seldom lower.
        return lambda saved: list(map(min, saved, given))
    return lambda saved: saved


def _first_rates(settings: Mapping[str, Any]) -> list[float]:
    return settings.get(description.FIRST_RATES) or [settings.get(description.FIRST_RATE, 0.0)]
