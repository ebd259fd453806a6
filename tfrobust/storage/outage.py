"""Tells storage that has gone away from files that are bad, and waits for it to come back.

The evidence is witnesses: files, or reads, that were good before. A read that fails while they
still pass is the fault of its own sample, and costs no wait.
"""

from __future__ import annotations

import collections
import os
import stat
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from tfrobust.faults import Accountant, Fault, counted
from tfrobust.liveness import watch

T = TypeVar("T")

_WITNESSES = 16
_READS_KEPT = 3
_FEW = 3
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 2.0


def _touch(path: str) -> None:
    if not stat.S_ISREG(os.stat(path).st_mode):  # Opening a pipe would wait for its writer.
        raise OSError("it is not a regular file")
    with open(path, "rb", buffering=0) as file:
        file.read(1)


class Outages:
    """Rides out the outages of one set of files. Thread-safe.

    ```python
    outages = Outages(accountant)
    outages.watch(files)
    pixels = outages.read(lambda: decode(files[0]))
    ```

    Args:
        accountant: It has the limit, `outage_seconds`, and records the warning.
        touch_url: Reads a byte of a file that is named by a URL, or raises `OSError`.
    """

    def __init__(self, accountant: Accountant, touch_url: Callable[[str], None] = _touch) -> None:
        self._accountant, self._touch_url = accountant, touch_url
        self._files: dict[str, None] = {}
        self._reads: collections.deque[Callable[[], Any]] = collections.deque(maxlen=_READS_KEPT)
        self._ended = float("-inf")
        self._deadline: float | None = None
        self._lock = threading.Lock()
        self._closed = threading.Event()

    def watch(self, files: Sequence[str]) -> None:
        """Takes some of `files` that can be read now as witnesses, until it has enough."""
        if (room := min(_WITNESSES - len(self._files), len(files))) > 0:
            # The offset keeps an even stride from meeting only images, and no masks.
            places = (len(files) * n // room + n % 2 * (len(files) > room) for n in range(room))
            chosen = [files[place % len(files)] for place in places]
            good = [path for path in chosen if path not in self._files and not self._error(path)]
            self._files = {**self._files, **dict.fromkeys(good)}

    def read(self, read: Callable[[], T], *, is_witness: bool = False) -> T:
        """Returns what `read` does, which is called again if it raised during an outage.

        With `is_witness` it may be called later too, when another read meets an error of the
        system. That finds the outages of storage whose files are not known.
        """
        while True:
            began = time.monotonic()
            try:
                result = read()
            except Exception as error:
                if not self.wait(began, error):
                    raise
            else:
                if is_witness:
                    self._reads.append(read)
                return result

    def wait(self, began: float, error: Exception | None = None) -> bool:
        """Waits if the storage is away. Returns whether a read that has failed deserves a retry.

        Args:
            began: When that read began, by `time.monotonic`.
            error: What it raised, if that is known.

        Raises:
            TooManyFaults: If the storage stays away for longer than `outage_seconds`.
        """
        with self._lock:
            if self._ended > began:
                return True
            tries_reads = _is_from_the_system(error)
            if not (evidence := self._files_away() or (tries_reads and self._reads_away())):
                return False
            self._wait_out(
                evidence, lambda: self._files_away() or (tries_reads and self._reads_away())
            )
            return True

    def close(self) -> None:
        """Ends every wait with `InterruptedError`, since nobody needs the reads any more."""
        self._closed.set()

    def _wait_out(self, evidence: str, is_away: Callable[[], object]) -> None:
        accountant, pause = self._accountant, _FIRST_PAUSE
        limit = accountant.policy.outage_seconds
        # Other threads that meet an outage which has run past its limit do not wait anew.
        self._deadline = self._deadline or time.monotonic() + limit
        # Numbered, so that two inputs which meet the same outage tell of it once.
        number = 1 + sum(
            fault.code == "outage" and fault.severity == "warning" for fault in accountant.faults
        )
        again = f" (outage {number})" if number > 1 else ""
        waiting = f"waiting for up to {limit:g} s"
        accountant.say_once(f"the storage that holds the data has gone away{again}; {waiting}")
        while is_away():
            if (left := self._deadline - time.monotonic()) <= 0:
                accountant.record(Fault(code="outage", stage="read", message=evidence), quiet=True)
                accountant.stop(
                    f"the storage that holds the data has been away for {limit:g} s "
                    "(outage_seconds)",
                    f"{evidence}. No file is to blame: bring the storage back, and run this again.",
                )
            watch.beat()
            if self._closed.wait(min(pause, left)):
                raise InterruptedError("the run ended while it waited for the storage")
            pause = min(2 * pause, _LONGEST_PAUSE)
        self._ended, self._deadline = time.monotonic(), None
        message = f"the storage went away and came back{again}, and no sample was lost to it"
        fault = Fault(code="outage", severity="warning", stage="read", message=message)
        accountant.record(fault, quiet=True)

    def _files_away(self) -> str | None:
        """Says which witness fails, if too many do for their own faults to explain it."""
        files = self._files
        failing = {path: error for path in files if (error := self._error(path))}
        # A file that is missing from a folder which still has others has been deleted.
        away = [path for path, error in failing.items() if not _was_deleted(path, error)]
        if (away and 3 * len(away) >= len(files)) or len(failing) == len(files) > _FEW:
            path = (away or list(failing))[0]
            cause = failing[path].strerror or failing[path]
            return f"{path}, which was read before, cannot be read ({cause})"
        return None

    def _reads_away(self) -> str | None:
        last = None
        for read in (reads := list(self._reads)):
            try:
                read()
            except Exception as error:
                last = error
            else:
                return None
        return (
            f"Each of {counted(len(reads), 'sample')} that read well before fails ({last})"
            if reads
            else None
        )

    def _error(self, path: str) -> OSError | None:
        try:
            (self._touch_url if "://" in path else _touch)(path)
        except OSError as error:
            return error
        return None


def _was_deleted(path: str, error: OSError) -> bool:
    if not isinstance(error, FileNotFoundError) or "://" in path:
        return isinstance(error, FileNotFoundError)
    try:
        with os.scandir(os.path.dirname(path) or ".") as entries:
            return any(entries)
    except OSError:
        return False


def _is_from_the_system(error: Exception | None) -> bool:
    """Decoders raise `OSError` too, but without a number."""
    return isinstance(error, (ConnectionError, TimeoutError)) or bool(getattr(error, "errno", None))
