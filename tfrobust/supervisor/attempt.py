"""Watches one start of the workers to its end."""

from __future__ import annotations

import signal
from collections.abc import Sequence

from tfrobust.faults import say
from tfrobust.supervisor.failure import Failure, Kind
from tfrobust.supervisor.family import Family
from tfrobust.supervisor.interrupts import Interrupts
from tfrobust.supervisor.worker import Worker

TICK = 0.05

_LOOK_INTERVAL = 0.5
_PEER_GRACE = 1.0
_EXIT_GRACE = 10.0
_LEAST_STOP_GRACE = 180.0


class Attempt:
    """The workers of one start."""

    def __init__(
        self, workers: Sequence[Worker], family: Family, interrupts: Interrupts, hang_timeout: float
    ) -> None:
        self._workers = workers
        self._family = family
        self._interrupts = interrupts
        self._timeout = hang_timeout
        self._looked_at = interrupts.now

    def wait(self) -> tuple[Worker, Failure] | None:
        """Returns the root cause of a failure, or `None` once all have finished or been stopped."""
        while self._interrupts.number is None:
            has_ended = not any(worker.is_running() for worker in self._workers)
            if any(worker.failure() for worker in self._workers):
                culprit = self._settle()
                if self._interrupts.number is None:
                    return culprit
            elif has_ended:
                return None
            self._tick()
        self._stop(self._interrupts.number)
        return None

    def _settle(self) -> tuple[Worker, Failure] | None:
        """Gives the other workers time to show that they are the cause, or to end in order."""
        began = self._interrupts.now
        reads = [worker.live_reads() for worker in self._workers]
        culprit = self._root_cause()
        while culprit and self._interrupts.number is None:
            waited = self._interrupts.now - began
            busy = [worker for worker in self._workers if worker.is_busy()]
            if culprit[1].kind in (Kind.HUNG, Kind.LOST_PEER):
                stuck = any(each.live_reads() == reads[each.index] != {} for each in busy)
                if not busy or (waited > _PEER_GRACE and not stuck):
                    break
                self._tick()
                culprit = self._root_cause() or culprit
            elif culprit[1].kind is Kind.FINAL and busy and waited < _EXIT_GRACE:
                self._tick()
            else:
                break
        return culprit

    def _root_cause(self) -> tuple[Worker, Failure] | None:
        found = [(worker, worker.failure() or worker.doom()) for worker in self._workers]
        return min(
            ((worker, failure) for worker, failure in found if failure),
            key=lambda pair: (pair[1].kind, not pair[0].live_reads()),
            default=None,
        )

    def _stop(self, number: int) -> None:
        deadline = self._interrupts.now + max(self._timeout, _LEAST_STOP_GRACE)
        for worker in self._workers:
            worker.ask_to_stop(signal.SIGTERM if number == signal.SIGHUP else number)
        if number == signal.SIGINT:
            say("stopping; press Ctrl-C again to stop without saving")
        while any(worker.is_busy() for worker in self._workers):
            if self._interrupts.is_urgent or self._interrupts.now > deadline:
                return
            self._tick()

    def _tick(self) -> None:
        self._interrupts.pause(TICK)
        now = self._interrupts.now
        if now - self._looked_at >= min(_LOOK_INTERVAL, self._timeout / 5):
            self._looked_at = now
            self._family.take_census()
            for worker in self._workers:
                worker.observe(now)
