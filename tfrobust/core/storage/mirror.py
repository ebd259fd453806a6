"""A local copy of a URL, with a record of what is the same on both sides."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import itertools
import json
import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import BinaryIO

from tfrobust.core.storage.atomic import write_json
from tfrobust.core.storage.remote import Remote, Unreachable, in_parallel, is_transferred, retried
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
        self._lost: set[str] = set()
        with contextlib.suppress(OSError, ValueError, TypeError, KeyError):
            stored = json.loads((path.parent / _RECORD_NAME).read_bytes())
            if stored["version"] == 1:
                self._record = {name: ((size, at), tag) for name, size, at, tag in stored["files"]}

    def remote_files(self) -> dict[str, str] | None:
        """Lists the URL. If its server is down and the copy is whole, warns and returns `None`."""
        try:
            return retried(self.remote.files)
        except Unreachable:
            if self._pulling.exists() or not self.local_files():
                raise
        say(f"cannot reach {self.remote.url}; using {self.path}, which may be out of date")
        return None

    def pull(self, files: dict[str, str]) -> None:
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
            if name in files and entry == (local.get(name), files[name])
        }
        self._download(files, files.keys() - self._record.keys())
        self._pulling.unlink()

    def reconcile(self, files: dict[str, str]) -> None:
        """Brings in the remote run, and keeps what still waits to be uploaded."""
        local = self.local_files()
        unsent = [] if self._pulling.exists() else self._unsent(local)
        if unsent and not self.is_overtaken(files):
            self._download(files, (files.keys() - local.keys()) | self._foreign(files))
            return
        if unsent:
            endings = itertools.chain([""], (f"-{number}" for number in itertools.count(2)))
            places = (Path(f"{self.path}.superseded{ending}") for ending in endings)
            aside = self.path.rename(next(place for place in places if not place.exists()))
            say(f"{self.remote.url} is newer than its local copy, which was moved to {aside}")
        self.pull(files)

    def is_overtaken(self, files: dict[str, str]) -> bool:
        """Returns whether another machine has written files that an upload would replace."""
        theirs = set(map(_series, self._foreign(files)))
        return not theirs.isdisjoint(map(_series, self._unsent(self.local_files())))

    def note_missing(self) -> None:
        """Keeps files that were lost locally from being taken for pruned ones."""
        self._lost = self._record.keys() - self.local_files()

    def push(self, confirm: Callable[[], None] = lambda: None) -> None:
        """Uploads what has changed or gone missing, and only then deletes what that replaces.

        Args:
            confirm: Called before each round of writes, which it prevents by raising.
        """
        files = self.remote.files()
        local = self.local_files()
        due = sorted({*self._unsent(local), *(local.keys() - files)}, key=lambda n: local[n][1])
        present, missing = set(map(_series, local)), self._record.keys() - local.keys() - self._lost
        pruned = {name for name in missing if _series(name) in present}
        is_whole = True
        for start in range(0, len(due), _OPEN_AT_ONCE):
            confirm()
            is_whole &= self._upload(due[start : start + _OPEN_AT_ONCE])
        if due:
            files = self.remote.files()
            for name in files.keys() & self._record.keys() & set(due):
                self._record[name] = self._record[name][0], files[name]
        if is_whole and pruned:
            confirm()
            in_parallel(self.remote.remove, pruned)
            self._record = {name: self._record[name] for name in self._record.keys() - pruned}
        self._save()

    def local_files(self) -> dict[str, Stamp]:
        """Returns the size and time of each local file, by relative name."""
        if self.path.is_file():
            return {"": _stamp(self.path.stat())}
        found = {}
        for folder, _, names in os.walk(self.path, onerror=_raise_unless_missing):
            for path in (Path(folder, name) for name in names):
                name = path.relative_to(self.path).as_posix()
                if is_transferred(name):
                    with contextlib.suppress(FileNotFoundError):
                        found[name] = _stamp(path.stat())
        return found

    def _foreign(self, files: dict[str, str]) -> set[str]:
        known = {name: version for name, (_, version) in self._record.items()}
        return {name for name in files if known.get(name) not in (files[name], _UNCONFIRMED)}

    def _unsent(self, local: dict[str, Stamp]) -> list[str]:
        sent = {name: stamp for name, (stamp, tag) in self._record.items() if tag != _UNCONFIRMED}
        return [name for name, stamp in local.items() if sent.get(name) != stamp]

    def _download(self, files: dict[str, str], names: Iterable[str]) -> None:
        def fetch(name: str) -> None:
            retried(lambda: self.remote.download(name, self.path / name))
            self._record[name] = _stamp((self.path / name).stat()), files[name]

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


def _series(name: str) -> str:
    """Returns a name without its numbers and checksum, which files that replace it share."""
    return re.sub(r"[0-9a-f]{16}|\d+", "", name)


def _raise_unless_missing(error: OSError) -> None:
    """A folder that cannot be listed must not pass for an empty one."""
    if not isinstance(error, FileNotFoundError):
        raise error


def _stamp(status: os.stat_result) -> Stamp:
    return status.st_size, status.st_mtime_ns
