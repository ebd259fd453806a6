"""A folder that a run writes in, which may stand for a remote one."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from tfrobust.core.storage.atomic import PARTIAL_PREFIX
from tfrobust.core.storage.errors import StorageError
from tfrobust.core.storage.lock import FolderLock
from tfrobust.core.storage.mirror import Mirror, mirror_path
from tfrobust.core.storage.remote import Unreachable, as_url, is_remote, retried
from tfrobust.faults import say

_FIRST_DELAY = 0.5
_LONGEST_DELAY = 15.0
_PROBE_NAME = f"{PARTIAL_PREFIX}probe"


@dataclasses.dataclass(frozen=True)
class WorkingFolder:
    """A local folder to write in. It is a path itself, and `folder / name` is one inside it.

    Attributes:
        path: The folder.
        sync: Starts to upload what has changed, if the folder is remote, and returns at once.
    """

    path: Path
    sync: Callable[[], None]

    def __truediv__(self, name: str) -> WorkingFolder:
        return WorkingFolder(self.path / name, self.sync)

    def __fspath__(self) -> str:
        return str(self.path)

    __str__ = __fspath__


def working_path(path_or_url: str | os.PathLike[str]) -> Path:
    """Returns the path that `working_folder` would give, without touching anything."""
    return mirror_path(as_url(path_or_url), "runs") if is_remote(path_or_url) else Path(path_or_url)


@contextlib.contextmanager
def working_folder(
    path_or_url: str | os.PathLike[str], *, flush_seconds: float = 120.0
) -> Iterator[WorkingFolder]:
    """Yields a local folder as it is, or a copy of a remote one that is uploaded in the background.

    A `WorkingFolder` is passed through, and so syncs the copy that it lies in. One process
    of a machine can hold a URL.

    Args:
        path_or_url: The folder. A local one is not created.
        flush_seconds: How long the end of the block waits for the last upload. If that fails, a
            warning says where the files are, and the next run on this machine uploads them.
    """
    path = working_path(path_or_url)
    if not is_remote(path_or_url):
        sync = path_or_url.sync if isinstance(path_or_url, WorkingFolder) else lambda: None
        yield WorkingFolder(path, sync)
        return
    url = as_url(path_or_url)
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(FolderLock(path.parent))
        except StorageError as error:
            raise StorageError(f"Cannot use {url}: {error}") from error
        mirror = Mirror(url, path)
        _fetch(mirror)
        uploader = _Uploader(mirror)
        uploader.start()
        stack.callback(uploader.finish, flush_seconds)
        yield WorkingFolder(path, uploader.request)


def _fetch(mirror: Mirror) -> None:
    """Brings the copy up to date, and finds out now whether uploads would be refused."""
    remote = mirror.remote
    if (files := mirror.remote_files()) is not None:
        if "" in files:
            raise StorageError(f"{remote.url} is a file. Name a folder.")
        retried(lambda: remote.upload(_PROBE_NAME, b""))
        with contextlib.suppress(StorageError):
            remote.remove(_PROBE_NAME)
        mirror.reconcile(files)
    mirror.forget_missing()
    mirror.path.mkdir(exist_ok=True)


class _Uploader(threading.Thread):
    """Pushes a mirror whenever asked, and keeps trying through an outage.

    A refusal is no outage: it is said once, and tried again only when next asked.
    """

    def __init__(self, mirror: Mirror) -> None:
        super().__init__(name="tfrobust-upload", daemon=True)
        self._mirror = mirror
        self._is_due, self._is_finishing = threading.Event(), threading.Event()
        self._is_finished = self._is_abandoned = False
        self.request()

    def request(self) -> None:
        self._is_due.set()

    def finish(self, seconds: float) -> None:
        try:
            self._is_finishing.set()
            self.request()
            self.join(seconds)
        finally:
            self._is_abandoned = True
            if not self._is_finished:
                say(
                    f"warning: {self._mirror.remote.url} is not up to date. The files are in "
                    f"{self._mirror.path}; the same command on this machine uploads them."
                )

    def run(self) -> None:
        delay, problem = 0.0, None
        while not (self._is_finished or self._is_abandoned):
            self._is_due.wait()
            self._is_due.clear()
            is_last = self._is_finishing.is_set()
            try:
                self._mirror.push()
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
