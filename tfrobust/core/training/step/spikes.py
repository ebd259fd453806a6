"""Detects spikes by comparing each step's loss and gradient norm with those of recent steps.

A spike is no fault. It is the sign to look at the values of the batch, as `outliers` does.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from tfrobust.core.training.step.measures import LOSS, StepMeasures

_WINDOW = 128  # The last one to two windows of steps are recent.
_FEWEST_SAMPLES = 8
# For these steps little is known of the usual, so the limits are this many times as wide.
_YOUNG_STEPS, _YOUNG_WIDTH = 16, 100
# Near zero, an ordinary hard sample is any number of times the recent greatest. So the usual loss
# and gradient are taken to be at least these, and at least these shares of the run's peak.
_LEAST, _SHARE_OF_PEAK = (1.0, 10.0), (0.1, 1.0)
_SHARE_OF_SIZE = 0.02  # Likewise for the change of a moving statistic.
_RUNAWAY = 1e4
_TOLERANCE = 1.1  # New limits have to be sent to the device, so small changes are passed over.


class SpikeWatch:
    """Follows the loss, the norm of the gradients, and the change of each moving statistic.

    Attributes:
        limits: The limit of each, or `None` while nothing is a spike.
        steps: How many steps it has followed since it began afresh.
        loss: The mean loss of the last few.
        stood_out: Whether the last call was early, or had a greater loss or gradient than is usual.
    """

    def __init__(self, factor: float | None) -> None:
        self.factor = factor
        self.begin_afresh()

    @property
    def is_young(self) -> bool:
        """Whether the limits still change from step to step."""
        return self.steps < _YOUNG_STEPS

    @property
    def has_run_away(self) -> bool:
        """Whether the loss has crept up to far above the lowest level that it has had."""
        return bool(self._levels is not None and self._levels[3, 0] > _RUNAWAY * self._calm)

    def begin_afresh(self) -> None:
        """Forgets the steps so far."""
        self.limits: np.ndarray | None = None
        self.steps, self._samples, self.loss = 0, 0, 0.0
        # The greatest of this window and of the last, the peak, and the level of the last steps.
        self._levels: np.ndarray | None = None
        self._last: np.ndarray | None = None
        self._calm, self.stood_out = np.inf, False

    def observe(self, reading: StepMeasures, samples: int, *, is_lasting: bool = False) -> None:
        """Follows the steps of one call, which have committed. A lasting level is not forgotten."""
        changes, sizes = reading.changes_and_sizes
        values = np.concatenate([reading.steps[:, LOSS:].max(axis=0), changes], dtype=np.float64)
        if self._levels is None or self._last is None or len(self._last) != len(values):
            self._levels, self._last = np.zeros((4, len(values))), np.zeros(len(values))
        levels, steps = self._levels, len(reading.steps)
        if (self.steps + steps) // _WINDOW > self.steps // _WINDOW:
            levels[1], levels[0] = levels[0], 0
        is_greater = (values > levels[0]).any()
        is_record = is_greater and (values[:2] > levels[:2, :2].max(axis=0)).any()
        self.stood_out = self.is_young or bool(is_record)
        np.maximum(levels[0], values, out=levels[0])
        np.minimum(values, self._last, out=levels[3])  # One step alone sets no level.
        np.maximum(levels[2], values if is_lasting else levels[3], out=levels[2])
        self.loss += (float(values[0]) - self.loss) * (0.2 if self.steps else 1)
        was_young, self._last = self.is_young, values
        self.steps, self._samples = self.steps + steps, self._samples + samples
        if is_greater or was_young:
            self._set_limits(levels, sizes)

    def allow_for(self, growth: float) -> None:
        """Notes that the data's values have grown by a factor, as the loss may by its square."""
        self._calm *= growth**2

    def prime(self, reading: StepMeasures) -> None:
        """Sets the first limits from a trial of rows that are taken to be ordinary."""
        self.observe(reading, _FEWEST_SAMPLES)

    def get_state(self) -> dict[str, Any]:
        """Returns what it remembers."""
        return {name: value for name, value in vars(self).items() if name != "factor"}

    def set_state(self, state: Mapping[str, Any]) -> None:
        """Takes back what `get_state` returned."""
        vars(self).update(
            {k: v.copy() if isinstance(v, np.ndarray) else v for k, v in state.items()}
        )
        self.limits = self.limits if self.factor else None

    def _set_limits(self, levels: np.ndarray, sizes: np.ndarray) -> None:
        shares = [*_SHARE_OF_PEAK, *[_SHARE_OF_PEAK[0]] * len(sizes)]
        least = np.concatenate([_LEAST, _SHARE_OF_SIZE * sizes])
        recent = levels[:2].max(axis=0)
        usual = np.max([recent, levels[2] * shares, least], axis=0)
        self._calm = min(self._calm, float(usual[0]))
        if self.factor is None or self._samples < _FEWEST_SAMPLES:
            return
        usual[2:][recent[2:] == 0] = np.inf  # It is frozen, and may be unfrozen.
        limits = usual * self.factor * (_YOUNG_WIDTH if self.is_young else 1)
        old = self.limits
        if old is None or ((limits > old * _TOLERANCE) | (limits * _TOLERANCE < old)).any():
            self.limits = limits
