"""The signals that a supervisor gets, and a clock that stands still while it is suspended."""

from __future__ import annotations

import contextlib
import os
import signal
import threading
import time
from collections.abc import Iterator
from types import FrameType

from tfrobust.core.supervisor.process_tree import ProcessTree

_ECHO_SECONDS = 1.0
_LONGEST_TICK = 1.0


class Interrupts:
    """Records requests to stop or to save, and passes Ctrl-Z on to the workers.

    Attributes:
        number: The first signal that asked the supervisor to stop.
        is_urgent: Whether a Ctrl-C followed it. One within a second is ignored, since a launcher
            may forward a signal that the terminal has already sent.
        is_save_wanted: Whether a SIGUSR1 has yet to be passed on.
        now: The seconds spent in `pause`. Time in suspension is left out, so that it is not taken
            for a hang.
    """

    def __init__(self, tree: ProcessTree) -> None:
        self.number: int | None = None
        self.is_urgent = self.is_save_wanted = False
        self.now = 0.0
        self._tree = tree
        self._asked_at = 0.0
        self._ticked_at = time.monotonic()

    @contextlib.contextmanager
    def handled(self) -> Iterator[Interrupts]:
        """Handles signals for the block, if this is the main thread."""
        handlers = dict.fromkeys((signal.SIGINT, signal.SIGTERM, signal.SIGUSR1), self._note)
        for number, handler in ((signal.SIGHUP, self._note), (signal.SIGTSTP, self._suspend)):
            if signal.getsignal(number) != signal.SIG_IGN:
                handlers[number] = handler
        with contextlib.ExitStack() as stack:
            if threading.current_thread() is threading.main_thread():
                for number, handler in handlers.items():
                    stack.callback(signal.signal, number, signal.signal(number, handler))
            yield self

    def pause(self, seconds: float) -> None:
        """Sleeps, and advances `now`."""
        time.sleep(seconds)
        last, self._ticked_at = self._ticked_at, time.monotonic()
        self.now += min(self._ticked_at - last, _LONGEST_TICK)

    def _note(self, number: int, _: FrameType | None) -> None:
        if number == signal.SIGUSR1:
            self.is_save_wanted = True
        elif self.number is None:
            self.number, self._asked_at = number, time.monotonic()
        elif number == signal.SIGINT and time.monotonic() - self._asked_at > _ECHO_SECONDS:
            self.is_urgent = True

    def _suspend(self, number: int, _: FrameType | None) -> None:
        self._tree.signal_groups(signal.SIGSTOP)
        os.kill(os.getpid(), signal.SIGSTOP)
        self._tree.signal_groups(signal.SIGCONT)
