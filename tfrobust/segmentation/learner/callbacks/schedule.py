"""The learning rate that follows from how far a run has come."""

from __future__ import annotations

import collections
import math
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tfrobust.core.training import StatefulCallback
from tfrobust.core.training.lowered_rate import rate_variables
from tfrobust.segmentation.learner.callbacks.run_clock import RunClock
from tfrobust.segmentation.learner.config import LearnerConfig

Decay = Callable[[float], float]

DECAYS: dict[str, Decay] = {
    "cosine": lambda done: 0.01 + 0.99 * (1 + math.cos(math.pi * done)) / 2,
    "linear": lambda done: 1 - 0.99 * done,
    "step": lambda done: 1.0 if done < 0.6 else 0.1 if done < 0.85 else 0.01,
    "constant": lambda done: 1.0,
}

_STEPS_AHEAD, _SHARE_AHEAD = 64, 0.02
_FIRST_FACTOR = 0.02


class Schedule(StatefulCallback):
    """Warms the learning rate up, then decays it. While it is level, others may change it.

    Copying a number to a GPU waits for all its work. So the rates of the next steps are copied
    there together, and each is then assigned on the device.

    Attributes:
        rate: The rate of the step under way, if this callback has just set it.
    """

    state_key = "Schedule"
    tolerates_lag = True

    def __init__(
        self, config: LearnerConfig, clock: RunClock, peak: float, decay: Decay | None
    ) -> None:
        super().__init__()
        self._clock = clock
        self._peak = peak
        self._decay = decay or DECAYS[config.schedule]
        self._warmup = config.warmup
        self._by_epoch = config.schedule_by == "epoch"
        self._decayed = 0.0
        self._factor: float | None = None
        self.rate: float | None = None
        self._ahead: collections.deque[tuple[float, float]] = collections.deque()
        self._rates = tf.Variable(tf.zeros(_STEPS_AHEAD), trainable=False)
        self._position = tf.Variable(0, dtype=tf.int64, trainable=False)
        self._assign_next = tf.function(self._assign, autograph=False)

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        if batch == 0 or not self._ahead:
            self._look_ahead(is_new_epoch=batch == 0)
        (self._decayed, factor), self.rate = self._ahead.popleft(), None
        if factor != self._factor:
            self._factor, self.rate = factor, self._peak * factor
            self._assign_next()

    def _look_ahead(self, *, is_new_epoch: bool) -> None:
        """Works out the next factors. By the clock, the pace so far says when each step will be."""
        clock, decayed, last = self._clock, self._decayed, self._factor
        count = _STEPS_AHEAD
        if clock.budget:
            steps = clock.expected_steps(clock.seconds_per_step)
            count = max(min(count, clock.steps // 2, int(steps * _SHARE_AHEAD)), 1)
        self._ahead.clear()
        rates = []
        for later in range(count):
            done = clock.done_after(later)
            if (is_new_epoch and not later) or not self._by_epoch:
                decayed = max(done - self._warmup, 0.0) / (1 - self._warmup)
            factor = float(self._decay(decayed))
            if done < self._warmup:
                factor *= max(done / self._warmup, _FIRST_FACTOR)
            self._ahead.append((decayed, factor))
            rates += [self._peak * factor] * (factor != last)
            last = factor
        if rates:
            self._rates.assign(rates + [0.0] * (_STEPS_AHEAD - len(rates)))
            self._position.assign(0)

    def _assign(self) -> None:
        rate = tf.gather(self._rates, self._position.assign_add(1) - 1)
        for variable in rate_variables(self.model):
            variable.assign(rate)

    def get_state(self) -> dict[str, Any]:
        return {"decayed": self._decayed, "factor": self._factor}

    def set_state(self, state: dict[str, Any]) -> None:
        self._decayed, self._factor = state["decayed"], state["factor"]
        self._ahead.clear()
