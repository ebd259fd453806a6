"""How far a run has come, by its steps or by the clock."""

from __future__ import annotations

import os
import time
from typing import Any

from tfrobust.core.training import StatefulCallback
from tfrobust.core.training.distribute.cluster import Cluster
from tfrobust.segmentation.learner.config import DEFAULT_EPOCHS, STARTED_VARIABLE, LearnerConfig

_ENDLESS = 10**9
_WHOLE_COMMAND_FROM = 120  # A shorter budget would go on starting up, so it counts training alone.
_LEAST_TRAINING = 0.25
_GRACE_SHARE, _GRACE_SECONDS, _LEAST_REVIEW = 0.08, 15, 5
_STEPS_MEASURED, _SECONDS_MEASURED = 10, 5


def started_at() -> float:
    """Returns when the `train` command began, or else the present, by `time.time`."""
    return float(os.environ.get(STARTED_VARIABLE) or time.time())


class RunClock(StatefulCallback):
    """Measures a run by its steps, or by the chief's clock, and ends it when the time is up.

    Attributes:
        epochs: The `epochs` to give to the loop.
        epoch: The epoch under way.
        steps: The steps so far, in all epochs.
        steps_per_epoch: How many an epoch has, once that is known.
        seconds: The time spent, over all starts, when the clock was last read.
        reserve: The seconds of the budget that are kept for the last scores.

    Args:
        began: When the command began, by `time.time`. The budget counts from then.
    """

    state_key = "Pace"
    tolerates_lag = True

    def __init__(
        self, config: LearnerConfig, cluster: Cluster, steps: int | None, began: float | None = None
    ) -> None:
        super().__init__()
        self.budget = config.minutes and config.minutes * 60
        self.epochs = _ENDLESS if self.budget or config.steps else config.epochs or DEFAULT_EPOCHS
        self.epoch = self.steps = self._step = 0
        self.steps_per_epoch = steps
        self.seconds = self._compiling = self._step_ended = self.reserve = 0.0
        self.total_steps = config.steps
        self._began = began if (self.budget or 0) >= _WHOLE_COMMAND_FROM else None
        self._cluster = cluster
        self._origin = time.monotonic()
        self._longest = [0.0, 0.0]

    @property
    def done(self) -> float:
        """The share of the run that is over. Under a budget, it starts after the first step."""
        return self.done_after(0)

    @property
    def is_by_epochs(self) -> bool:
        """Whether the run's length is a number of epochs."""
        return self.epochs != _ENDLESS

    @property
    def is_time_up(self) -> bool:
        """Whether a budget of time or of steps has been spent."""
        if self.total_steps:
            return self.steps >= self.total_steps
        return bool(self.budget and self.seconds >= self._deadline)

    @property
    def seconds_per_step(self) -> float:
        """The mean so far, without the first step."""
        return (self.seconds - self._compiling) / max(self.steps - 1, 1)

    @property
    def usual_seconds_per_step(self) -> float | None:
        """The mean without the longest steps, which compile or validate, once it can be told."""
        steps = self.steps - 1 - len(self._longest)
        seconds = self.seconds - self._compiling - sum(self._longest)
        return seconds / steps if steps >= _STEPS_MEASURED and seconds > _SECONDS_MEASURED else None

    @property
    def _deadline(self) -> float:
        """A slow start leaves at least a share of the budget to train in."""
        assert self.budget
        least = self._compiling + _LEAST_TRAINING * self.budget if self._began else 0
        return max(self.budget - self.reserve * bool(self._began), least)

    def expected_steps(self, seconds_per_step: float) -> float:
        """Returns the steps that a budget of time will allow in all, at a given pace."""
        return self.steps + max(self._deadline - self.seconds, 0) / max(seconds_per_step, 1e-6)

    def done_after(self, steps: int) -> float:
        """Returns what `done` will be so many steps later in this epoch."""
        if self.total_steps:
            return min((self.steps - 1 + steps) / self.total_steps, 1.0)
        if self.budget:
            left, spent = self._deadline - self._compiling, self.seconds - self._compiling
            return min((spent + steps * self.seconds_per_step) / left, 1.0) if left > 0 else 1.0
        per_epoch = self.steps_per_epoch
        within = min((self._step + steps) / per_epoch, 1.0) if per_epoch else 0.5
        return (self.epoch + within) / self.epochs

    def seconds_of_grace(self) -> float:
        """Returns how much longer the work after a budget's end may take."""
        assert self.budget
        over = time.monotonic() - self._origin - self.budget if self._began else 0
        return max(_GRACE_SHARE * self.budget + _GRACE_SECONDS - over, _LEAST_REVIEW)

    def read_clock(self) -> float:
        """Returns the time spent. Every worker must call this at the same points."""
        self.seconds = time.monotonic() - self._origin
        if self.budget:
            self.seconds = self._cluster.gather(round(self.seconds * 1000))[0][0] / 1000
        return self.seconds

    def on_train_begin(self, logs: Any = None) -> None:
        self._origin = time.monotonic() - (max(time.time() - self._began, 0) if self._began else 0)

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self.epoch = epoch

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        self._step = batch
        self.steps += 1

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        before = self._step_ended
        self._step_ended = self.read_clock()
        if self.steps == 1:
            self._compiling = self.seconds
        else:
            self._longest = sorted([*self._longest, self.seconds - before])[1:]
        if self.is_time_up:
            self.model.stop_training = True

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self.steps_per_epoch = self.steps_per_epoch or self._step + 1

    def goal(self) -> Any:
        return self.budget or self.total_steps

    def get_state(self) -> dict[str, Any]:
        return {
            "steps": self.steps,
            "steps_per_epoch": self.steps_per_epoch,
            "seconds": time.monotonic() - self._origin,
            "compiling": self._compiling,
            "reserve": self.reserve,
        }

    def set_state(self, state: dict[str, Any]) -> None:
        self.steps, self.seconds = state["steps"], state["seconds"]
        self.steps_per_epoch = self.steps_per_epoch or state["steps_per_epoch"]
        self._compiling, self.reserve = state["compiling"], state.get("reserve", 0.0)
        self._origin, self._step_ended = time.monotonic() - self.seconds, self.seconds
