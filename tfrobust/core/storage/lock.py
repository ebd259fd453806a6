"""A lock that keeps two runs out of one local or mounted folder."""

from __future__ import annotations

import contextlib
import errno
import os
from collections.abc import Iterator
from pathlib import Path

import filelock

from tfrobust.core.storage.errors import NO_ROOM, InUse, cannot_write
from tfrobust.core.storage.lease import Lease

LOCK_NAME = ".lock"

_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)
_LEASE_BYTES = 1024


class FolderLock:
    """Holds a folder for this run, and creates it if need be.

    The system's lock refuses a second run at once, and is freed when the process dies. It may not
    reach other machines that mount the folder, so a lease is taken too.
    """

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self._folder = Path(folder)
        self._lease = Lease(_LocalFolder(self._folder))

    def __enter__(self) -> FolderLock:
        with contextlib.ExitStack() as stack:
            try:
                stack.enter_context(system_lock(self._folder))
                self._lease.take()
            except filelock.Timeout:
                raise self._lease.refusal() from None
            except InUse:
                raise
            except OSError as error:
                raise cannot_write(self._folder, error) from error
            stack.callback(self._remove_lock_file)
            stack.callback(self._lease.release)
            self._held = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._held.close()

    def confirm(self) -> None:
        """Raises `InUse` if another run has taken the folder over."""
        with contextlib.suppress(OSError):  # The write that follows meets the same trouble.
            self._lease.confirm()
        self._lease.raise_if_lost()

    def _remove_lock_file(self) -> None:
        with contextlib.suppress(OSError):
            (self._folder / LOCK_NAME).unlink()


@contextlib.contextmanager
def system_lock(folder: Path, *, wait: bool = False) -> Iterator[None]:
    """Locks a folder, if its file system has locks. Raises `filelock.Timeout` if it is held."""
    folder.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(
        folder / LOCK_NAME, blocking=wait, thread_local=False, fallback_to_soft=False
    )
    try:
        lock.acquire()
    except OSError as error:
        if error.errno not in _NO_LOCKS:
            raise
    try:
        yield
    finally:
        lock.release()


class _LocalFolder:
    """Keeps a lease, which is padded and written in place so that a full disk cannot end it."""

    def __init__(self, path: Path) -> None:
        self.url = os.path.realpath(path)

    def read(self, name: str) -> bytes:
        with contextlib.suppress(FileNotFoundError), open(Path(self.url, name), "rb") as file:
            return file.read()
        return b""

    def upload(self, name: str, content: bytes) -> None:
        try:
            with open(os.open(Path(self.url, name), os.O_WRONLY | os.O_CREAT, 0o666), "wb") as file:
                file.write(content.ljust(_LEASE_BYTES))
                file.truncate()
        except OSError as error:
            if error.errno not in NO_ROOM:  # It is written at the first renewal that has room.
                raise

    def remove(self, name: str) -> None:
        Path(self.url, name).unlink()
