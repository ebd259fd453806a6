"""The status file, in which a supervised process writes its heartbeat and its progress."""

from __future__ import annotations

import contextlib
import dataclasses
import enum
import os
import struct
import threading
from collections.abc import Iterator
from pathlib import Path

FOLDER_VARIABLE = "TFROBUST_WATCH"
FINAL_NAME = "final.txt"

_LAYOUT = struct.Struct("4q")
_NOT_YET = -1


class Mode(enum.IntEnum):
    """What a process is doing, which sets how long it may be silent. Higher is stricter."""

    NOT_WATCHING = 0
    MAY_BE_SLOW = 1
    WATCHING = 2


@dataclasses.dataclass(frozen=True)
class Status:
    """What one process last reported.

    Attributes:
        beats: The number of heartbeats so far.
        mode: What it is doing.
        step: The last global step that it trained.
        saved: The last global step that it saved.
    """

    beats: int
    mode: Mode
    step: int | None
    saved: int | None


class StatusWriter:
    """Keeps the status file of this process up to date. Thread-safe."""

    def __init__(self, folder: Path) -> None:
        self._file = os.open(folder / f"{os.getpid()}.status", os.O_WRONLY | os.O_CREAT, 0o600)
        self._lock = threading.RLock()
        self._modes = [Mode.NOT_WATCHING]
        self._beats = 0
        self._step = self._saved = _NOT_YET
        self.beat()

    def beat(self, *, step: int | None = None, saved: int | None = None) -> None:
        """Writes a heartbeat, with the step that was trained or saved, if any."""
        with self._lock:
            self._beats += 1
            self._step = self._step if step is None else int(step)
            self._saved = self._saved if saved is None else int(saved)
            record = _LAYOUT.pack(self._beats, self._modes[-1], self._step, self._saved)
            with contextlib.suppress(OSError):
                os.pwrite(self._file, record, 0)

    @contextlib.contextmanager
    def during(self, mode: Mode) -> Iterator[None]:
        """Reports `mode` for the block. Generators may leave their blocks in any order."""
        with self._lock:
            self._modes.append(mode)
            self.beat()
        try:
            yield
        finally:
            with self._lock:
                del self._modes[-1 - self._modes[::-1].index(mode)]
                self.beat()


def read_statuses(folder: Path) -> dict[int, Status]:
    """Returns the status of each process that has reported to `folder`, by process id."""
    statuses = {}
    for path in folder.glob("*.status"):
        with contextlib.suppress(OSError, struct.error):
            beats, mode, *steps = _LAYOUT.unpack(path.read_bytes())
            step, saved = (None if each == _NOT_YET else each for each in steps)
            statuses[int(path.stem)] = Status(beats, Mode(mode), step, saved)
    return statuses
