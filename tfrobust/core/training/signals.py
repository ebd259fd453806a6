"""Holds back SIGTERM and Ctrl-C until the step is over, and takes SIGUSR1 as a call to save."""

from __future__ import annotations

import contextlib
import signal
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from tfrobust.core.storage.termination import ECHO_SECONDS


class Interrupted(Exception):
    """Leaves the loop once a signal has been heeded."""


class Signals:
    """Notes the first signal, and lets a second take its course at once.

    Attributes:
        received: The number of the signal, or 0.
        heeded: Whether every worker knows of it, and is about to save and leave.
        wants_save: Whether SIGUSR1 has come since the last save.
    """

    def __init__(self) -> None:
        self.received = 0
        self.heeded = self.wants_save = False
        self._time = 0.0
        self._handlers: dict[int, Any] = {}

    @contextlib.contextmanager
    def handled(self, *, can_save: bool) -> Iterator[None]:
        """The block of a run. A signal that was held back gets its usual handler at the end."""
        number = getattr(signal, "SIGUSR1", None)
        if can_save and number and signal.getsignal(number) in (signal.SIG_DFL, signal.SIG_IGN):
            self._install(number, lambda *_: setattr(self, "wants_save", True))
        try:
            with contextlib.suppress(Interrupted):
                yield
        finally:
            self._release()
        if self.received:
            signal.raise_signal(self.received)

    def hold_back(self) -> None:
        """Begins to hold back SIGTERM and Ctrl-C. Until then there is nothing new to save."""
        for number in (signal.SIGINT, signal.SIGTERM):
            if signal.getsignal(number) not in (signal.SIG_IGN, None):
                self._install(number, self._note)

    def heed(self, number: int) -> None:
        """Takes on the signal that some worker has received, if `number` is not 0."""
        if number:
            self.received, self.heeded = self.received or number, True

    def _install(self, number: int, handler: Callable[[int, Any], None]) -> None:
        if threading.current_thread() is threading.main_thread():
            self._handlers[number] = signal.signal(number, handler)

    def _note(self, number: int, _frame: Any) -> None:
        if not self.received:
            self.received, self._time = number, time.monotonic()
        elif not self._time:
            self._time = time.monotonic()  # Another worker's has come first.
        elif number == signal.SIGINT or time.monotonic() > self._time + ECHO_SECONDS:
            self._release()
            signal.raise_signal(number)

    def _release(self) -> None:
        while self._handlers:
            signal.signal(*self._handlers.popitem())
