"""How far a run has come, and the learning rate that follows from that."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from typing import Any

from tfrobust.core.training import StatefulCallback
from tfrobust.core.training.distribute.cluster import Cluster
from tfrobust.segmentation.learner.config import DEFAULT_EPOCHS, LearnerConfig

Decay = Callable[[float], float]

DECAYS: dict[str, Decay] = {
    "cosine": lambda done: 0.01 + 0.99 * (1 + math.cos(math.pi * done)) / 2,
    "linear": lambda done: 1 - 0.99 * done,
    "step": lambda done: 1.0 if done < 0.6 else 0.1 if done < 0.85 else 0.01,
    "constant": lambda done: 1.0,
}

_ENDLESS = 10**9
_FIRST_FACTOR = 0.02


class RunClock(StatefulCallback):
    """Measures a run by its steps, or by the chief's clock, and ends it when the time is up.

    Attributes:
        epochs: The `epochs` to give to the loop.
        epoch: The epoch under way.
        steps: The steps so far, in all epochs.
        steps_per_epoch: How many an epoch has, once that is known.
        seconds: The time spent, over all starts, when the clock was last read.
    """

    state_key = "Pace"
    tolerates_lag = True

    def __init__(self, config: LearnerConfig, cluster: Cluster, steps: int | None) -> None:
        super().__init__()
        self.budget = config.minutes and config.minutes * 60
        self.epochs = _ENDLESS if self.budget else config.epochs or DEFAULT_EPOCHS
        self.epoch = self.steps = self._step = 0
        self.steps_per_epoch = steps
        self.seconds = self._compiling = 0.0
        self._cluster = cluster
        self._origin = time.monotonic()

    @property
    def done(self) -> float:
        """The share of the run that is over. Under a budget, it starts after the first step."""
        if self.budget:
            left = self.budget - self._compiling
            return min((self.seconds - self._compiling) / left, 1.0) if left > 0 else 1.0
        within = min(self._step / self.steps_per_epoch, 1.0) if self.steps_per_epoch else 0.5
        return (self.epoch + within) / self.epochs

    @property
    def is_time_up(self) -> bool:
        """Whether a budget has been spent."""
        return bool(self.budget and self.seconds >= self.budget)

    def read_clock(self) -> float:
        """Returns the time spent. Every worker must call this at the same points."""
        self.seconds = time.monotonic() - self._origin
        if self.budget:
            self.seconds = self._cluster.gather(round(self.seconds * 1000))[0][0] / 1000
        return self.seconds

    def on_train_begin(self, logs: Any = None) -> None:
        self._origin = time.monotonic()

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self.epoch = epoch

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        self._step = batch
        self.steps += 1

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self.read_clock()
        if self.steps == 1:
            self._compiling = self.seconds
        if self.is_time_up:
            self.model.stop_training = True

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self.steps_per_epoch = self.steps_per_epoch or self._step + 1

    def goal(self) -> Any:
        return self.budget

    def get_state(self) -> dict[str, Any]:
        return {
            "steps": self.steps,
            "steps_per_epoch": self.steps_per_epoch,
            "seconds": time.monotonic() - self._origin,
            "compiling": self._compiling,
        }

    def set_state(self, state: dict[str, Any]) -> None:
        self.steps, self.seconds = state["steps"], state["seconds"]
        self.steps_per_epoch = self.steps_per_epoch or state["steps_per_epoch"]
        self._compiling = state["compiling"]
        self._origin = time.monotonic() - self.seconds


class Schedule(StatefulCallback):
    """Warms the learning rate up, then decays it. While it is level, others may change it."""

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

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        done = self._clock.done
        if batch == 0 or not self._by_epoch:
            self._decayed = max(done - self._warmup, 0.0) / (1 - self._warmup)
        factor = float(self._decay(self._decayed))
        if done < self._warmup:
            factor *= max(done / self._warmup, _FIRST_FACTOR)
        if factor != self._factor:
            self._factor = factor
            self.model.optimizer.learning_rate = self._peak * factor

    def get_state(self) -> dict[str, Any]:
        return {"decayed": self._decayed, "factor": self._factor}

    def set_state(self, state: dict[str, Any]) -> None:
        self._decayed, self._factor = state["decayed"], state["factor"]
