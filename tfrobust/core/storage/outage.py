"""Tells storage that has gone away from files that are bad, and waits for it to come back.

When a read fails, some files that are known to be good are read too. If they fail as well, there is
an outage. If they pass, the sample itself is bad, and nothing is waited for.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Sequence
from typing import NoReturn, TypeVar

from tfrobust.core.liveness import watch
from tfrobust.core.storage.known_good import KnownGood, errors_of, touch
from tfrobust.faults import Accountant, Fault

T = TypeVar("T")

_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 2.0
_SECONDS_TO_ANSWER = 3.0  # Sound storage is given this long, however low the limit is.
_LASTING_ERRORS = (FileNotFoundError, PermissionError, IsADirectoryError, NotADirectoryError)


class Outages:
    """Waits while the storage of one set of files is away. Thread-safe.

    ```python
    outages = Outages(accountant)
    outages.watch(files)
    pixels = outages.read(lambda: decode(files[0]))
    ```

    Args:
        accountant: It has the limit, `outage_seconds`, and records the warning.
        touch_url: Reads a byte of a file that is named by a URL, or raises `OSError`.
        known_good: Files that were chosen earlier, while the storage was there.
        holding: What the storage holds, for the messages.
    """

    def __init__(
        self,
        accountant: Accountant,
        touch_url: Callable[[str], None] = touch,
        *,
        known_good: KnownGood | None = None,
        holding: str = "the data",
    ) -> None:
        self._accountant, self._known_good = accountant, known_good or KnownGood(touch_url)
        self._storage = f"the storage that holds {holding}"
        self._came_back = self._gave_up = float("-inf")
        self._deadline: float | None = None
        self._evidence = ""
        self._lock = threading.Lock()
        self._closed = threading.Event()

    def watch(self, files: Sequence[str]) -> None:
        """Remembers a few of `files` that can be read now, to test the storage with later."""
        self._known_good.add(files)

    def read(self, read: Callable[[], T], *, remember: bool = False) -> T:
        """Returns what `read` does, which is called again after an outage or one I/O error.

        With `remember`, a `read` that passes is kept, and called again to test the storage when
        a later read meets an I/O error. This is for inputs whose files are not known.
        """
        is_first = True
        while True:
            began = time.monotonic()
            try:
                result = read()
            except Exception as error:
                if not self.wait(began, error):
                    if not (is_first and may_pass(error)):
                        raise
                    is_first = False
            else:
                if remember:
                    self._known_good.reads.append(read)
                return result

    def insist(self, read: Callable[[], T]) -> T:
        """Returns what `read` does, where nothing can go on without it: any `OSError` is an outage.

        Raises:
            TooManyFaults: If it keeps failing for longer than `outage_seconds`.
        """
        began, results = time.monotonic(), list[T]()
        try:
            return read()
        except OSError as error:
            first: list[Exception | None] = [error]

        def look(deadline: float) -> str | None:
            again = [lambda: results.append(read())]
            error = (first or errors_of(again, deadline, self._closed)).pop()
            if error is not None and not isinstance(error, OSError):
                raise error
            return None if error is None else str(error).rstrip(".")

        self._wait_if_away(began, look)
        return results[0] if results else self.insist(read)

    def wait(self, began: float, error: Exception | None = None) -> bool:
        """Waits if the storage is away. Returns whether a read that has failed deserves a retry.

        Args:
            began: When that read began, by `time.monotonic`.
            error: What it raised, if that is known.

        Raises:
            TooManyFaults: If the storage stays away for longer than `outage_seconds`.
        """

        def look(deadline: float) -> str | None:
            evidence = self._known_good.files_away(deadline, self._closed)
            if evidence is None and _is_from_the_system(error):
                return self._known_good.reads_away(deadline, self._closed)
            return evidence

        return self._wait_if_away(began, look)

    def close(self) -> None:
        """Ends every wait with `InterruptedError`, since nobody needs the reads any more."""
        self._closed.set()

    def _wait_if_away(self, began: float, look: Callable[[float], str | None]) -> bool:
        """`look` returns the evidence of an outage, if it finds any by its deadline."""
        with self._lock:
            if self._came_back > began:
                return True
            if self._gave_up > began:
                self._give_up()
            # Later reads that meet an outage which has run past its limit do not wait anew.
            deadline = self._deadline or time.monotonic() + self._accountant.policy.outage_seconds
            pause, again = _FIRST_PAUSE, None
            while evidence := look(max(deadline, time.monotonic() + _SECONDS_TO_ANSWER)):
                self._pause(0)
                self._evidence, self._deadline = evidence, deadline
                again = self._announce() if again is None else again
                if (left := deadline - time.monotonic()) <= 0:
                    self._give_up()
                watch.beat()
                self._pause(min(pause, left))
                pause = min(2 * pause, _LONGEST_PAUSE)
            self._deadline = None
            if again is None:
                return False
            self._came_back = time.monotonic()
            message = f"the storage went away and came back{again}, and no sample was lost to it"
            fault = Fault(code="outage", severity="warning", stage="read", message=message)
            self._accountant.record(fault, quiet=True)
            return True

    def _announce(self) -> str:
        """Returns the outage's number in words, so that two inputs tell of it once."""
        faults, limit = self._accountant.faults, self._accountant.policy.outage_seconds
        number = 1 + sum(fault.code == "outage" and fault.severity == "warning" for fault in faults)
        again = f" (outage {number})" if number > 1 else ""
        waiting = f"waiting for up to {limit:g} s"
        self._accountant.say_once(f"{self._storage} has gone away{again}; {waiting}")
        return again

    def _pause(self, seconds: float) -> None:
        if self._closed.wait(seconds):
            raise InterruptedError("the run ended while it waited for the storage")

    def _give_up(self) -> NoReturn:
        accountant, evidence, self._gave_up = self._accountant, self._evidence, time.monotonic()
        accountant.record(Fault(code="outage", stage="read", message=evidence), quiet=True)
        accountant.stop(
            f"{self._storage} has been away for {accountant.policy.outage_seconds:g} s "
            "(outage_seconds)",
            f"{evidence}. No file is to blame: bring the storage back, and run this again.",
        )


def may_pass(error: Exception | None) -> bool:
    """Returns whether an error is of the disk or the network, and says nothing about a file."""
    return _is_from_the_system(error) and not isinstance(error, _LASTING_ERRORS)


def _is_from_the_system(error: BaseException | None) -> bool:
    """Decoders raise `OSError` too, but without a number."""
    return isinstance(error, (ConnectionError, TimeoutError)) or bool(getattr(error, "errno", None))
