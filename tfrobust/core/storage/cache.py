"""Reads from a path or URL, and writes one file to either."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from tfrobust.core.storage.atomic import atomic_path
from tfrobust.core.storage.errors import StorageError, cannot_write, explaining_full_disk
from tfrobust.core.storage.lock import system_lock
from tfrobust.core.storage.mirror import Mirror, mirror_path, mirrored_url
from tfrobust.core.storage.remote import Remote, as_url, is_remote, retried

_IN_A_COPY = re.compile(r"(.*/copies/[0-9a-f]{16})/[^/]+(.*)", re.DOTALL)


def local_copy(path_or_url: str | os.PathLike[str]) -> Path:
    """Returns a local path as it is, and for a URL an up-to-date copy in the cache.

    Only what has changed is fetched. While the server is down, an earlier complete copy is used,
    with a warning.
    """
    if not is_remote(path_or_url):
        return Path(path_or_url)
    url = as_url(path_or_url)
    path = mirror_path(url, "copies")
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(system_lock(path.parent, wait=True))
        except OSError as error:
            raise cannot_write(path.parent, error) from error
        mirror = Mirror(url, path)
        if files := mirror.remote_files():
            mirror.pull(files)
        elif files is not None:
            raise StorageError(f"There is no file at or under {url}. Check the URL.")
    return path


def original_path(local: str | os.PathLike[str]) -> str:
    """Returns the URL of a file that `local_copy` has fetched, or else the path."""
    if found := _IN_A_COPY.fullmatch(os.fspath(local).replace(os.sep, "/")):
        with contextlib.suppress(OSError, ValueError, TypeError, KeyError):
            return mirrored_url(found[1]) + found[2]
    return os.fspath(local)


@contextlib.contextmanager
def output_file(path_or_url: str | os.PathLike[str]) -> Iterator[Path]:
    """Yields a local path to write, whose content appears at `path_or_url` if the block succeeds.

    If an upload fails, the `StorageError` says where the file was kept.
    """
    if is_remote(path_or_url):
        with explaining_full_disk(path_or_url), _uploaded(Remote(as_url(path_or_url))) as scratch:
            yield scratch
        return
    target = Path(path_or_url)
    if target.is_dir():
        raise StorageError(f"{target} is a folder. Name a file.")
    with explaining_full_disk(target), contextlib.ExitStack() as stack:
        try:
            scratch = stack.enter_context(atomic_path(target))
            scratch.touch()
        except OSError as error:
            raise cannot_write(target, error) from error
        yield scratch


@contextlib.contextmanager
def _uploaded(remote: Remote) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="tfrobust-") as folder:
        kept = mirror_path(remote.url, "unsent")
        scratch = Path(folder, kept.name)
        yield scratch
        try:
            retried(lambda: remote.upload("", scratch.read_bytes()))
        except StorageError as error:
            kept.parent.mkdir(parents=True, exist_ok=True)
            shutil.move(scratch, kept)
            raise StorageError(f"{error} The file is kept at {kept}.") from error
