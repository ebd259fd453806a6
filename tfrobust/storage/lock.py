"""A lock that keeps two runs out of one folder."""

from __future__ import annotations

import contextlib
import json
import os
import socket
import sys
from pathlib import Path

from tfrobust.storage.errors import StorageError, cannot_write

LOCK_NAME = ".lock"

_held: set[int] = set()


class FolderLock:
    """Holds a folder for this run, and creates it if need be.

    The system frees the lock when the process dies. It is taken on the folder itself, so that
    deleting the lock file frees nothing, and on the lock file, which other machines that mount the
    folder can see. A file system without locks is used unlocked.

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
            self._take(self._folder, os.O_RDONLY)
            self._take(self._folder / LOCK_NAME, os.O_RDWR | os.O_CREAT)
        except BlockingIOError:
            self._release()
            raise StorageError(
                f"{self._folder} is in use by {self._holder()}. Stop it, or choose another folder."
            ) from None
        except OSError as error:
            self._release()
            raise cannot_write(self._folder, error) from error
        holder = {"version": 1, "pid": os.getpid(), "host": socket.gethostname()}
        with contextlib.suppress(OSError):
            (self._folder / LOCK_NAME).write_text(json.dumps(holder))
        return self

    def __exit__(self, *_: object) -> None:
        if _held.issuperset(self._descriptors):
            with contextlib.suppress(OSError):
                (self._folder / LOCK_NAME).unlink()
        self._release()

    def _take(self, path: Path, flags: int) -> None:
        if sys.platform == "win32":
            return
        import fcntl

        descriptor = os.open(path, flags, 0o666)
        self._descriptors.append(descriptor)
        _held.add(descriptor)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if self._wait else fcntl.LOCK_NB))
        except BlockingIOError:
            raise
        except OSError:
            return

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


def _forget_locks() -> None:
    """Keeps a forked helper, which may outlive a killed run, from holding that run's locks."""
    while _held:
        os.close(_held.pop())


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_forget_locks)
