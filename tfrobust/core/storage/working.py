"""A folder that a run writes in, which may stand for a remote one."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import filelock

from tfrobust.core.storage.errors import InUse, StorageError, cannot_write
from tfrobust.core.storage.lease import Lease
from tfrobust.core.storage.lock import FolderLock, system_lock
from tfrobust.core.storage.mirror import Mirror, mirror_path
from tfrobust.core.storage.remote import Remote, Unreachable, as_url, is_remote, retried
from tfrobust.core.storage.termination import unwinding_on_sigterm
from tfrobust.faults import say

_FIRST_DELAY = 0.5
_LONGEST_DELAY = 15.0


@dataclasses.dataclass(frozen=True)
class WorkingFolder:
    """A local folder to write in. It is a path itself, and `folder / name` is one inside it.

    Attributes:
        path: The folder.
        sync: Starts to upload what has changed, if the folder is remote, and returns at once.
        confirm: Raises `InUse` if another run has taken the folder over. Call it before a write.
    """

    path: Path
    sync: Callable[[], None] = lambda: None
    confirm: Callable[[], None] = lambda: None

    def __truediv__(self, name: str) -> WorkingFolder:
        return WorkingFolder(self.path / name, self.sync, self.confirm)

    def __fspath__(self) -> str:
        return str(self.path)

    __str__ = __fspath__


def working_path(path_or_url: str | os.PathLike[str]) -> Path:
    """Returns the path that `working_folder` would give, without touching anything."""
    return mirror_path(as_url(path_or_url), "runs") if is_remote(path_or_url) else Path(path_or_url)


@contextlib.contextmanager
def held_folder(
    path_or_url: str | os.PathLike[str], *, is_result: bool = True
) -> Iterator[WorkingFolder]:
    """As `working_folder`, but a local folder too is created and held for this run alone."""
    if isinstance(path_or_url, WorkingFolder) or is_remote(path_or_url):
        with working_folder(path_or_url, is_result=is_result) as folder:
            yield folder
    else:
        with FolderLock(path_or_url) as lock:
            yield WorkingFolder(Path(path_or_url), confirm=lock.confirm)


@contextlib.contextmanager
def working_folder(
    path_or_url: str | os.PathLike[str], *, is_result: bool = True, flush_seconds: float = 120.0
) -> Iterator[WorkingFolder]:
    """Yields a local folder as it is, or a copy of a remote one that is uploaded in the background.

    A `WorkingFolder` is passed through, and so syncs the copy that it lies in. One run at a time
    can hold a URL.

    Args:
        path_or_url: The folder. A local one is not created.
        is_result: Whether the files are what the caller was run for. If so, a last upload that
            fails raises `StorageError`, lest the machine be given up. Otherwise it is a warning.
        flush_seconds: How long leaving the block, on SIGTERM too, waits for the last upload. The
            copy is kept, so what is missing then goes up with the next run.
    """
    path = working_path(path_or_url)
    if not is_remote(path_or_url):
        yield path_or_url if isinstance(path_or_url, WorkingFolder) else WorkingFolder(path)
        return
    url = as_url(path_or_url)
    lease = Lease(Remote(url))
    with unwinding_on_sigterm(), contextlib.ExitStack() as stack:
        try:
            stack.enter_context(system_lock(path.parent))
        except filelock.Timeout:
            raise lease.refusal() from None
        except OSError as error:
            raise cannot_write(path.parent, error) from error
        stack.callback(lease.release)
        mirror = Mirror(url, path)
        _fetch(mirror, lease)
        uploader = _Uploader(mirror, lease)
        uploader.start()
        must_arrive = False  # An error of the block is not hidden behind this one.
        try:
            yield WorkingFolder(path, uploader.request, lease.raise_if_lost)
            must_arrive = is_result
        finally:
            uploader.finish(flush_seconds, must_arrive=must_arrive)
    lease.raise_if_lost()


def _fetch(mirror: Mirror, lease: Lease) -> None:
    """Takes the lease and brings the copy up to date, unless the server is down."""
    remote = mirror.remote
    if (files := mirror.remote_files()) is not None:
        if "" in files:
            raise StorageError(f"{remote.url} is a file. Name a folder.")
        retried(lease.take)
        mirror.reconcile(retried(remote.files))  # The last holder may have written meanwhile.
    mirror.note_missing()
    mirror.path.mkdir(exist_ok=True)


class _Uploader(threading.Thread):
    """Pushes a mirror whenever asked, and keeps trying through an outage.

    A refusal is no outage: it is said once, and tried again only when next asked.
    """

    def __init__(self, mirror: Mirror, lease: Lease) -> None:
        super().__init__(name="tfrobust-upload", daemon=True)
        self._mirror, self._lease = mirror, lease
        self._may_upload = lease.is_taken
        self._is_due, self._is_finishing = threading.Event(), threading.Event()
        self._is_finished = self._is_abandoned = self._is_lost = False
        self.request()

    def request(self) -> None:
        self._is_due.set()

    def finish(self, seconds: float, *, must_arrive: bool) -> None:
        try:
            self._is_finishing.set()
            self.request()
            self.join(seconds)
        finally:
            self._is_abandoned = True
            if not self._is_finished and not self._is_lost:
                problem = (
                    f"{self._mirror.remote.url} is not up to date. The files are in "
                    f"{self._mirror.path}; the same command on this machine uploads them."
                )
                if must_arrive:
                    raise StorageError(problem)
                say(f"warning: {problem}")

    def run(self) -> None:
        delay, problem = 0.0, None
        while not (self._is_finished or self._is_abandoned):
            self._is_due.wait()
            self._is_due.clear()
            is_last = self._is_finishing.is_set()
            try:
                self._push()
            except InUse:
                self._is_lost = True
                return
            except OSError as error:
                is_outage = isinstance(error, Unreachable)
                if type(error) is not problem:
                    state = "are held back, and will be retried" if is_outage else "have failed"
                    say(f"warning: uploads {state}. {error}")
                problem = type(error)
                if is_outage:
                    delay = min(2 * delay or _FIRST_DELAY, _LONGEST_DELAY)
                    self.request()
                    time.sleep(_FIRST_DELAY)
                    self._is_finishing.wait(delay)
                elif is_last:
                    return
            else:
                if problem:
                    say(f"{self._mirror.remote.url} is up to date again")
                delay, problem, self._is_finished = 0.0, None, is_last

    def _push(self) -> None:
        """A run that began while the server was down first sees that no other has come since."""
        mirror, lease = self._mirror, self._lease
        if not self._may_upload:
            with contextlib.suppress(InUse):
                if not lease.is_taken:
                    lease.take()
            if not lease.is_taken or mirror.is_overtaken(mirror.remote.files()):
                lease.give_up(f"Another run has written to {mirror.remote.url}")
            lease.raise_if_lost()
            self._may_upload = True
        mirror.push(lease.confirm)
