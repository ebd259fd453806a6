"""Files and reads that were good before. If they fail too, the storage has gone away."""

from __future__ import annotations

import collections
import contextlib
import functools
import os
import stat
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

from tfrobust.core.liveness import watch
from tfrobust.faults import counted

_FILES_KEPT = 16
_READS_KEPT = 3
_FEW = 3
_TICK = 0.05
_SECONDS_TO_CHOOSE = 10.0


def touch(path: str) -> None:
    """Reads a byte of a local file, or raises `OSError`."""
    if not stat.S_ISREG(os.stat(path).st_mode):  # Opening a pipe would wait for its writer.
        raise OSError("it is not a regular file")
    with open(path, "rb", buffering=0) as file:
        file.read(1)


def errors_of(
    calls: Sequence[Callable[[], Any]], deadline: float, closed: threading.Event | None = None
) -> list[Exception | None]:
    """Returns what each call raises, and `TimeoutError` for those that outlast `deadline`.

    One call to storage that is away can take minutes. So they are made in the background, in one
    more thread for as long as some have not begun, and this thread keeps up the heartbeat.
    """
    errors: dict[int, Exception | None] = {}
    waiting, done = collections.deque(enumerate(calls)), threading.Event()

    def work() -> None:
        with contextlib.suppress(IndexError):
            while True:
                number, call = waiting.popleft()
                try:
                    call()
                    errors[number] = None
                except Exception as error:
                    errors[number] = error
                if len(errors) == len(calls):
                    done.set()

    while calls:
        if waiting:
            threading.Thread(target=work, daemon=True).start()
        if done.wait(_TICK) or time.monotonic() > deadline or (closed and closed.is_set()):
            break
        watch.beat()
    waiting.clear()
    return [errors.get(n, TimeoutError("it gives no answer")) for n in range(len(calls))]


class KnownGood:
    """A few files and reads that were good, with which the storage can be tested. Thread-safe.

    Args:
        touch_url: Reads a byte of a file that is named by a URL, or raises `OSError`.

    Attributes:
        reads: The latest reads that were good. They stand in where the files are not known.
    """

    def __init__(self, touch_url: Callable[[str], None] = touch) -> None:
        self.reads: collections.deque[Callable[[], Any]] = collections.deque(maxlen=_READS_KEPT)
        self._touch_url = touch_url
        self._files: dict[str, None] = {}

    def add(self, files: Sequence[str]) -> None:
        """Takes some of `files` that can be read now, until it has enough."""
        if (room := min(_FILES_KEPT - len(self._files), len(files))) > 0:
            # The offset keeps an even stride from meeting only images, and no masks.
            places = (len(files) * n // room + n % 2 * (len(files) > room) for n in range(room))
            chosen = [files[place % len(files)] for place in places]
            new = [path for path in chosen if path not in self._files]
            failing = self._failing(new, time.monotonic() + _SECONDS_TO_CHOOSE, None)
            good = [path for path in new if path not in failing]
            self._files = {**self._files, **dict.fromkeys(good)}

    def files_away(self, deadline: float, closed: threading.Event) -> str | None:
        """Says which file fails, if too many do for their own faults to explain it."""
        files = list(self._files)
        failing = self._failing(files, deadline, closed)
        # A file that is missing from a folder which still has others has been deleted.
        away = [path for path, error in failing.items() if not _was_deleted(path, error)]
        if (away and 3 * len(away) >= len(files)) or len(failing) == len(files) > _FEW:
            path = (away or list(failing))[0]
            cause = getattr(failing[path], "strerror", None) or failing[path]
            return f"{path}, which was read before, cannot be read ({cause})"
        return None

    def reads_away(self, deadline: float, closed: threading.Event) -> str | None:
        """Says how the reads fail, if all do. They run the user's code, so one at a time."""
        error = None
        for read in (reads := list(self.reads)):
            (error,) = errors_of([read], deadline, closed)
            if error is None or time.monotonic() > deadline:
                break
        samples = counted(len(reads), "sample")
        return None if error is None else f"Each of {samples} that read well before fails ({error})"

    def _failing(
        self, paths: Sequence[str], deadline: float, closed: threading.Event | None
    ) -> dict[str, Exception]:
        calls = [functools.partial(self._touch_url if "://" in p else touch, p) for p in paths]
        errors = errors_of(calls, deadline, closed)
        return {path: error for path, error in zip(paths, errors, strict=True) if error}


def _was_deleted(path: str, error: Exception) -> bool:
    if not isinstance(error, FileNotFoundError) or "://" in path:
        return isinstance(error, FileNotFoundError)
    try:
        with os.scandir(os.path.dirname(path) or ".") as entries:
            return any(entries)
    except OSError:
        return False
