"""A lock that keeps two runs out of one folder."""

from __future__ import annotations

import contextlib
import json
import os
import socket
import sys
import time
from pathlib import Path

from tfrobust.core.storage.errors import StorageError, cannot_write
from tfrobust.faults import say

LOCK_NAME = ".lock"

# Windows lets nobody else read a locked byte, so one is locked far past the text of the file.
_LOCKED_BYTE = 2**30

_held: set[int] = set()


class FolderLock:
    """Holds a folder for this run, and creates it if need be.

    The system frees the lock when the process dies. It is taken on the folder itself, so that
    deleting the lock file frees nothing, and on the lock file, which other machines that mount the
    folder can see. Windows locks only the file, and lets nobody delete it meanwhile. A file system
    without locks is used unlocked, with a warning.

    Args:
        folder: The folder to hold.
        wait: Whether to wait for another holder, rather than raise `StorageError`.
    """

    def __init__(self, folder: str | os.PathLike[str], *, wait: bool = False) -> None:
        self._folder = Path(folder)
        self._wait = wait
        self._descriptors: list[int] = []

    def __enter__(self) -> FolderLock:
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            is_locked = not _is_windows() and self._take(self._folder, os.O_RDONLY)
            is_locked |= self._take(self._folder / LOCK_NAME, os.O_RDWR | os.O_CREAT)
        except BlockingIOError:
            self._release()
            raise StorageError(
                f"{self._folder} is in use by {self._holder()}. Stop it, or choose another folder."
            ) from None
        except OSError as error:
            self._release()
            raise cannot_write(self._folder, error) from error
        if not is_locked:
            say(f"warning: {self._folder} cannot be locked. See that no other run uses it.")
        holder = {"version": 1, "pid": os.getpid(), "host": socket.gethostname()}
        with contextlib.suppress(OSError):
            (self._folder / LOCK_NAME).write_text(json.dumps(holder))
        return self

    def __exit__(self, *_: object) -> None:
        is_ours = _held.issuperset(self._descriptors)
        if _is_windows():
            self._release()  # It deletes no open file, and so none that another run has taken.
        if is_ours:
            with contextlib.suppress(OSError):
                (self._folder / LOCK_NAME).unlink()
        self._release()

    def _take(self, path: Path, flags: int) -> bool:
        """Returns whether the file system has locks. `BlockingIOError` means another holder."""
        descriptor = os.open(path, flags, 0o666)
        self._descriptors.append(descriptor)
        _held.add(descriptor)
        try:
            (_lock_on_windows if _is_windows() else _lock_on_posix)(descriptor, self._wait)
        except BlockingIOError:
            raise
        except OSError:
            return False
        return True

    def _release(self) -> None:
        for descriptor in _held.intersection(self._descriptors):
            _held.remove(descriptor)
            os.close(descriptor)
        self._descriptors.clear()

    def _holder(self) -> str:
        try:
            holder = json.loads((self._folder / LOCK_NAME).read_bytes())
            return f"another run (process {holder['pid']} on {holder['host']})"
        except (OSError, ValueError, TypeError, KeyError):
            return "another run"


def _is_windows() -> bool:
    return sys.platform == "win32"


def _lock_on_posix(descriptor: int, wait: bool) -> None:
    import fcntl

    fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))


def _lock_on_windows(descriptor: int, wait: bool) -> None:
    import msvcrt

    os.lseek(descriptor, _LOCKED_BYTE, os.SEEK_SET)
    while True:
        try:
            return msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)  # type: ignore[attr-defined]
        except PermissionError as error:
            if not wait:
                raise BlockingIOError from error
        time.sleep(0.1)


def _forget_locks() -> None:
    """Keeps a forked helper, which may outlive a killed run, from holding that run's locks."""
    while _held:
        os.close(_held.pop())


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_forget_locks)
