"""A local copy of a URL, with a record of what is the same on both sides."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import json
import os
import re
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import BinaryIO

from tfrobust.core.storage.atomic import write_json
from tfrobust.core.storage.remote import (
    Remote,
    RemoteFile,
    Unreachable,
    in_parallel,
    is_transferred,
    retried,
)
from tfrobust.faults import say

CACHE_VARIABLE = "TFROBUST_CACHE"

_RECORD_NAME = "mirror.json"
_OPEN_AT_ONCE = 64
_UNCONFIRMED = ""

Stamp = tuple[int, int]


def mirror_path(url: str, kind: str) -> Path:
    """Returns where the copy of `url` lies. Its parent belongs to that copy alone."""
    user_cache = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    cache = Path(os.environ.get(CACHE_VARIABLE) or Path(user_cache, "tfrobust")).expanduser()
    digest = hashlib.sha256(os.fsencode(url)).hexdigest()[:16]
    name = re.split(r"[/\\]", url.partition("?")[0])[-1]
    usable = is_transferred(name) and name != _RECORD_NAME
    return cache.absolute() / kind / digest / (name if usable else f"_{name}")


@functools.cache
def mirrored_url(folder: str) -> str:
    """Returns the URL whose copy lies in `folder`, which is named by that URL's digest."""
    return json.loads(Path(folder, _RECORD_NAME).read_bytes())["url"]


class Mirror:
    """Copies what has changed between a URL and its place in the cache.

    For each file the record holds the local stamp and the remote version at the last transfer.
    The version is `_UNCONFIRMED` from just before an upload until the next listing, so that a
    kill never makes this machine's upload look like another's.
    """

    def __init__(self, url: str, path: Path) -> None:
        self.remote = Remote(url)
        self.path = path
        self._pulling = path.with_name(f"{path.name}.pulling")
        self._record: dict[str, tuple[Stamp, str]] = {}
        with contextlib.suppress(OSError, ValueError, TypeError, KeyError):
            stored = json.loads((path.parent / _RECORD_NAME).read_bytes())
            if stored["version"] == 1:
                self._record = {name: ((size, at), tag) for name, size, at, tag in stored["files"]}

    def remote_files(self) -> dict[str, RemoteFile] | None:
        """Lists the URL. If its server is down and the copy is whole, warns and returns `None`."""
        try:
            return retried(self.remote.files)
        except Unreachable:
            if self._pulling.exists() or not self.local_files():
                raise
        say(f"cannot reach {self.remote.url}; using {self.path}, which may be out of date")
        return None

    def pull(self, files: dict[str, RemoteFile]) -> None:
        """Makes the local copy the same as the remote `files`."""
        self._pulling.touch()
        local = self.local_files()
        for name in local.keys() - files.keys():
            (self.path / name).unlink()
        for folder, _, _ in os.walk(self.path, topdown=False):
            with contextlib.suppress(OSError):
                os.rmdir(folder)
        self._record = {
            name: entry
            for name, entry in self._record.items()
            if name in files and entry == (local.get(name), files[name].version)
        }
        self._download(files, files.keys() - self._record.keys())
        self._pulling.unlink()

    def reconcile(self, files: dict[str, RemoteFile]) -> None:
        """Brings in the remote run, unless the local copy is newer and waits to be uploaded."""
        local = self.local_files()
        unsent = [] if self._pulling.exists() else self._unsent(local)
        versions = {name: version for name, (_, version) in self._record.items()}
        foreign = {
            name: file.modified
            for name, file in files.items()
            if versions.get(name) not in (file.version, _UNCONFIRMED)
        }
        if unsent and max([0, *foreign.values()]) < max(local[name][1] for name in unsent) / 1e9:
            self._download(files, (files.keys() - local.keys()) | (foreign.keys() - unsent))
            return
        if unsent:
            aside = self.path.with_name(f"{self.path.name}.superseded")
            shutil.rmtree(aside, ignore_errors=True)
            self.path.rename(aside)
            say(f"{self.remote.url} is newer than its local copy, which was moved to {aside}")
        self.pull(files)

    def forget_missing(self) -> None:
        """Keeps files that were lost locally from being taken for pruned ones."""
        self._record = {
            name: self._record[name] for name in self._record.keys() & self.local_files()
        }

    def push(self) -> None:
        """Uploads what has changed or gone missing, and only then deletes what was pruned."""
        files = self.remote.files()
        local = self.local_files()
        due = sorted({*self._unsent(local), *(local.keys() - files)}, key=lambda n: local[n][1])
        pruned = self._record.keys() - local.keys()
        is_whole = True
        for start in range(0, len(due), _OPEN_AT_ONCE):
            is_whole &= self._upload(due[start : start + _OPEN_AT_ONCE])
        if due:
            files = self.remote.files()
            for name in files.keys() & self._record.keys() & set(due):
                self._record[name] = self._record[name][0], files[name].version
        if is_whole:
            in_parallel(self.remote.remove, pruned)
            self._record = {name: self._record[name] for name in self._record.keys() - pruned}
        self._save()

    def local_files(self) -> dict[str, Stamp]:
        """Returns the size and time of each local file, by relative name."""
        if self.path.is_file():
            return {"": _stamp(self.path.stat())}
        found = {}
        for folder, _, names in os.walk(self.path):
            for path in (Path(folder, name) for name in names):
                name = path.relative_to(self.path).as_posix()
                if is_transferred(name):
                    with contextlib.suppress(FileNotFoundError):
                        found[name] = _stamp(path.stat())
        return found

    def _unsent(self, local: dict[str, Stamp]) -> list[str]:
        sent = {name: stamp for name, (stamp, tag) in self._record.items() if tag != _UNCONFIRMED}
        return [name for name, stamp in local.items() if sent.get(name) != stamp]

    def _download(self, files: dict[str, RemoteFile], names: Iterable[str]) -> None:
        def fetch(name: str) -> None:
            retried(lambda: self.remote.download(name, self.path / name))
            self._record[name] = _stamp((self.path / name).stat()), files[name].version

        try:
            in_parallel(fetch, sorted(names))
        finally:
            self._save()

    def _upload(self, names: list[str]) -> bool:
        """Returns whether all were still there. Once open, a file outlasts being pruned."""
        opened: dict[str, BinaryIO] = {}
        with contextlib.ExitStack() as stack:
            for name in names:
                with contextlib.suppress(FileNotFoundError):
                    opened[name] = stack.enter_context((self.path / name).open("rb"))
                    self._record[name] = _stamp(os.fstat(opened[name].fileno())), _UNCONFIRMED
            self._save()
            in_parallel(lambda name: self.remote.upload(name, opened[name].read()), opened)
        return len(opened) == len(names)

    def _save(self) -> None:
        """Stores the record. Without it, as on a full disk, files are only copied once more."""
        files = [[name, *stamp, tag] for name, (stamp, tag) in list(self._record.items())]
        document = {"version": 1, "url": self.remote.url, "files": files}
        with contextlib.suppress(OSError):
            write_json(self.path.parent / _RECORD_NAME, document)


def _stamp(status: os.stat_result) -> Stamp:
    return status.st_size, status.st_mtime_ns
