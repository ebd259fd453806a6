"""Lets SIGTERM end a process only once its folders have been uploaded and freed."""

from __future__ import annotations

import contextlib
import signal
import threading
import time
from collections.abc import Iterator

# A scheduler signals every process of a job, and a parent passes its own signal on.
ECHO_SECONDS = 5.0


@contextlib.contextmanager
def unwinding_on_sigterm() -> Iterator[None]:
    """SIGTERM leaves the block as an exception does, and then takes its usual course.

    A later SIGTERM ends the process at once. A handler of the script's own is left as it is.
    """
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield
        return
    received: float | None = None
    is_open = True

    def leave(number: int, _frame: object) -> None:
        nonlocal received
        if is_open and received is None:
            received = time.monotonic()
            raise SystemExit(128 + number)
        # After the block, a handler that was installed within it may hand the signal on.
        if not is_open or time.monotonic() > (received or 0) + ECHO_SECONDS:
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)

    signal.signal(signal.SIGTERM, leave)
    try:
        yield
    finally:
        is_open = False
        if signal.getsignal(signal.SIGTERM) is leave:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
        if received is not None:
            signal.raise_signal(signal.SIGTERM)
