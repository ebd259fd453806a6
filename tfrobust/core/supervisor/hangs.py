"""Decides when a silent process has hung."""

from __future__ import annotations

from collections.abc import Hashable

from tfrobust.core.liveness.status import Mode

_IDLE_SHARE = 0.03
_IDLE_SLACK = 0.05
_PATIENCE = 10
_LEAST_IDLE_PATIENCE = 60.0
_LEAST_BUSY_PATIENCE = 3600.0


class Silence:
    """Measures how long a worker has sent no heartbeat, and how long it has been idle."""

    def __init__(self, hang_timeout: float, now: float) -> None:
        self._timeout = hang_timeout
        self._signs: Hashable = None
        self._now = self._heard = self._worked = now
        self._processor_seconds = 0.0

    @property
    def seconds(self) -> float:
        """The time since the last heartbeat."""
        return self._now - self._heard

    def observe(self, now: float, signs: Hashable, processor_seconds: float) -> None:
        """Updates both times. `signs` is any value that changes with each heartbeat."""
        self._now = now
        has_spoken = signs != self._signs
        if has_spoken:
            self._signs, self._heard = signs, now
        used = abs(processor_seconds - self._processor_seconds)
        if has_spoken or used > _IDLE_SHARE * (now - self._worked) + _IDLE_SLACK:
            self._worked, self._processor_seconds = now, processor_seconds

    def is_hang(self, mode: Mode | None, *, is_reading: bool) -> bool:
        """Returns whether the worker has hung. `mode` is `None` for a program without tfrobust.

        A compile is silent and busy, and a deadlock is silent and idle. So an idle worker is given
        less time than a busy one.
        """
        if mode is None:
            return False
        idle = self._now - self._worked
        if mode is Mode.WATCHING:
            return self.seconds > self._timeout
        patience = _PATIENCE * self._timeout
        if is_reading and (idle > self._timeout or self.seconds > patience):
            return True
        if mode is Mode.MAY_BE_SLOW and self.seconds > max(
            _PATIENCE * patience, _LEAST_BUSY_PATIENCE
        ):
            return True
        return idle > max(patience, _LEAST_IDLE_PATIENCE)
