"""Watches the workers from one start until they finish, fail or are stopped."""

from __future__ import annotations

import dataclasses
import signal
from collections.abc import Sequence

from tfrobust.core.supervisor.failure import Failure, Kind
from tfrobust.core.supervisor.interrupts import Interrupts
from tfrobust.core.supervisor.process_tree import ProcessTree
from tfrobust.core.supervisor.worker import Worker
from tfrobust.faults import say

TICK = 0.05

_LOOK_INTERVAL = 0.5
_PEER_GRACE = 1.0
_EXIT_GRACE = 10.0
_LEAST_STOP_GRACE = 180.0


@dataclasses.dataclass
class Attempt:
    """One start of all workers."""

    workers: Sequence[Worker]
    tree: ProcessTree
    interrupts: Interrupts
    hang_timeout: float
    _looked_at: float = 0.0

    def wait(self) -> tuple[Worker, Failure] | None:
        """Returns the worker that caused a failure and why, or `None` if all ended or stopped."""
        while self.interrupts.number is None:
            has_ended = not any(worker.is_running() for worker in self.workers)
            if any(worker.failure() for worker in self.workers):
                culprit = self._wait_for_the_others()
                if self.interrupts.number is None:
                    return culprit
            elif has_ended:
                return None
            self._tick()
        self._stop(self.interrupts.number)
        return None

    def _wait_for_the_others(self) -> tuple[Worker, Failure] | None:
        """After a failure, waits briefly: another worker may be the cause, or may be saving."""
        began = self.interrupts.now
        reads = [worker.live_reads() for worker in self.workers]
        culprit = self._root_cause()
        while culprit and self.interrupts.number is None:
            waited = self.interrupts.now - began
            busy = [worker for worker in self.workers if worker.is_busy()]
            # A scheduler sends SIGTERM to one process at a time, so others may still be saving.
            is_orderly = culprit[1].kind is Kind.FINAL or culprit[1].is_termination
            if culprit[1].kind in (Kind.HUNG, Kind.LOST_PEER):
                stuck = any(each.live_reads() == reads[each.index] != {} for each in busy)
                if not busy or (waited > _PEER_GRACE and not stuck):
                    break
                self._tick()
                culprit = self._root_cause() or culprit
            elif busy and waited < _EXIT_GRACE and is_orderly:
                self._tick()
            else:
                break
        return culprit

    def _root_cause(self) -> tuple[Worker, Failure] | None:
        found = [(worker, worker.failure() or worker.pending_failure()) for worker in self.workers]
        return min(
            ((worker, failure) for worker, failure in found if failure),
            key=lambda pair: (pair[1].kind, not pair[0].live_reads()),
            default=None,
        )

    def _stop(self, number: int) -> None:
        deadline = self.interrupts.now + max(self.hang_timeout, _LEAST_STOP_GRACE)
        for worker in self.workers:
            worker.ask_to_stop(signal.SIGTERM if number == signal.SIGHUP else number)
        if number == signal.SIGINT:
            say("stopping; press Ctrl-C again to stop without saving")
        while any(worker.is_busy() for worker in self.workers):
            if self.interrupts.is_urgent or self.interrupts.now > deadline:
                return
            self._tick()

    def _tick(self) -> None:
        self.interrupts.pause(TICK)
        if self.interrupts.is_save_wanted:
            self.interrupts.is_save_wanted = False
            for worker in self.workers:
                worker.send_signal(signal.SIGUSR1)
        now = self.interrupts.now
        if now - self._looked_at >= min(_LOOK_INTERVAL, self.hang_timeout / 5):
            self._looked_at = now
            self.tree.refresh()
            for worker in self.workers:
                worker.observe(now)
