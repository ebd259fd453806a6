"""Holds back SIGTERM and Ctrl-C until the step is over."""

from __future__ import annotations

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any


class Interrupted(Exception):
    """Leaves the loop once a signal has been heeded."""


class Signals:
    """Notes the first signal, and lets a second take its course at once.

    Attributes:
        received: The number of the signal, or 0.
        heeded: Whether every worker knows of it, and is about to save and leave.
    """

    def __init__(self) -> None:
        self.received = 0
        self.heeded = False
        self._handlers: dict[int, Any] = {}

    @contextlib.contextmanager
    def held_back(self) -> Iterator[None]:
        """Defers a signal to the end of the block, where its usual handler gets it."""
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                if signal.getsignal(number) not in (signal.SIG_IGN, None):
                    self._handlers[number] = signal.signal(number, self._note)
        try:
            with contextlib.suppress(Interrupted):
                yield
        finally:
            self._release()
        if self.received:
            signal.raise_signal(self.received)

    def heed(self, number: int) -> None:
        """Takes on the signal that some worker has received, if `number` is not 0."""
        if number:
            self.received, self.heeded = self.received or number, True

    def _note(self, number: int, _frame: Any) -> None:
        if self.received:
            self._release()
            signal.raise_signal(number)
        self.received = number

    def _release(self) -> None:
        while self._handlers:
            signal.signal(*self._handlers.popitem())
