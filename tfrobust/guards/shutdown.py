"""Lets the interpreter exit while tf.data is still reading ahead through Python code.

Python ends any thread that asks for the interpreter once it is shutting down, and an iterator's
destructor then waits for that thread for ever. A script that fails in a loop over a data set
would hang. So the exit first waits until the buffers are full and the calls have ceased.
"""

from __future__ import annotations

import atexit
import contextlib
import threading
import time
from collections.abc import Iterator

_QUIET_SECONDS = 0.2
_LONGEST_WAIT = 30.0

_calls: set[int] = set()
_last_call = -_QUIET_SECONDS


@contextlib.contextmanager
def before_exit() -> Iterator[None]:
    """Marks a call from tf.data, which an exit waits for."""
    global _last_call
    _calls.add(threading.get_ident())
    try:
        yield
    finally:
        _last_call = time.monotonic()
        _calls.discard(threading.get_ident())


@atexit.register
def _wait_for_calls() -> None:
    deadline = time.monotonic() + _LONGEST_WAIT
    while (now := time.monotonic()) < deadline and (_calls or now < _last_call + _QUIET_SECONDS):
        time.sleep(0.01)
