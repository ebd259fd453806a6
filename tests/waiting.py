"""Waits for something that another thread or process does."""

import time


def eventually(condition, seconds=60):
    """Returns the first true value of `condition()`. The limit only ends a test that has failed."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)
    return value
