"""The few operations on a URL that the rest of this package needs, through fsspec."""

from __future__ import annotations

import contextlib
import datetime
import os
import posixpath
import re
import secrets
import time
from collections.abc import Callable, Iterable, Iterator
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import Any, TypeVar

from tfrobust.core.storage.atomic import PARTIAL_PREFIX, atomic_path
from tfrobust.core.storage.errors import StorageError, causes_of, explaining_full_disk
from tfrobust.core.storage.lease import LEASE_NAME
from tfrobust.core.storage.lock import LOCK_NAME

RETRY_DELAYS = (0.5, 1.0, 2.0, 4.0, 8.0)

_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+://")
_COLLAPSED_URL = re.compile(r"^(s3a?|gs|gcs|az|abfs):/(?=[^/])")
_PACKAGES = {"s3": "s3fs", "s3a": "s3fs", "gs": "gcsfs", "gcs": "gcsfs"}
# The names of botocore's and google-auth's errors, and the codes that S3 gives under status 400.
_CREDENTIAL_ERRORS = re.compile(r"Credential|Token|Authoriz|Refresh|NonRetryable")
_TIME_KEYS = ("LastModified", "mtime", "updated", "last_modified", "created")
_VERSION_KEYS = ("ETag", "etag", "md5Hash", "generation")
_THREADS = 8

Item = TypeVar("Item")


class Unreachable(StorageError):
    """The server did not answer as it should. A later try may succeed."""


def is_remote(path: str | os.PathLike[str]) -> bool:
    """Returns whether `path` is a URL, even one whose `//` was halved by `pathlib`."""
    return _URL.match(as_url(path)) is not None


def as_url(path: str | os.PathLike[str]) -> str:
    """Returns the one spelling of a URL by which it is cached."""
    return _COLLAPSED_URL.sub(r"\1://", os.fspath(path)).rstrip("/")


def is_transferred(name: str) -> bool:
    """Returns whether a relative name is copied: no scratch file, lock, or way out of a folder."""
    return not any(
        part in ("", ".", "..", LOCK_NAME, LEASE_NAME) or part.startswith(PARTIAL_PREFIX)
        for part in name.split("/")
    )


class Remote:
    """A remote file or folder. Names are relative to it, and `""` is the file itself.

    Every method raises `StorageError`, which is an `Unreachable` where a retry may help.
    """

    def __init__(self, url: str) -> None:
        import fsspec

        self.url = url
        protocol = url.partition("://")[0]
        options: dict[str, Any] = {"skip_instance_cache": True}  # This never reaches a back end.
        if protocol in _PACKAGES:  # Others pass on what they do not know, as SFTP does to paramiko.
            options["use_listings_cache"] = False
        if _PACKAGES.get(protocol) == "s3fs":
            # Retries are ours: botocore's, inside those of s3fs, take minutes to report an outage.
            configured = fsspec.config.conf.get("s3", {}).get("config_kwargs", {})
            options["config_kwargs"] = {"retries": {"max_attempts": 0}, **configured}
        try:
            self._system, self._root = fsspec.core.url_to_fs(url, **options)
        except ImportError as error:
            remedy = f"Run: pip install {_PACKAGES[protocol]}" if protocol in _PACKAGES else error
            raise StorageError(f"{url} needs a package that is not installed. {remedy}") from error
        except (ValueError, OSError) as error:
            raise StorageError(f"Cannot use {url}: {error}. Check the URL.") from error

    def files(self) -> dict[str, str]:
        """Returns each file at or under the URL, with a text that changes whenever it does."""
        with self._translated("list"):
            self._system.invalidate_cache()
            try:
                found = self._find(self._root)
            except FileNotFoundError as error:
                if _is_refusal(error):
                    raise
                return {}
            prefix = self._root.rstrip("/") + "/"
            files = {
                path[len(prefix) :]: _version(details)
                for path, details in found.items()
                if path.startswith(prefix) and is_transferred(path[len(prefix) :])
            }
            if files or self._root not in found:
                return files
            details = self._system.info(self._root)
            return {"": _version(details)} if details["type"] == "file" else {}

    def read(self, name: str) -> bytes:
        """Returns the content of a small file, which is empty if there is none."""
        with self._translated("read"), contextlib.suppress(FileNotFoundError):
            self._system.invalidate_cache()
            return self._system.cat_file(self._path(name))
        return b""

    def download(self, name: str, target: Path) -> None:
        """Copies one file to `target`, whole or not at all."""
        with self._translated("fetch"), explaining_full_disk(target), atomic_path(target) as copy:
            self._system.get_file(self._path(name), str(copy))

    def upload(self, name: str, content: bytes) -> None:
        """Writes one file, whole or not at all."""
        path = self._path(name)
        with self._translated("write to"):
            if self._system.async_impl:  # An object store: no folders, and writes are atomic.
                self._system.pipe_file(path, content)
                return
            folder = posixpath.dirname(path)
            scratch = f"{folder}/{PARTIAL_PREFIX}{secrets.token_hex(6)}"
            self._system.makedirs(folder, exist_ok=True)
            self._system.pipe_file(scratch, content)
            self._system.mv(scratch, path)

    def remove(self, name: str) -> None:
        """Deletes one file, if it is there."""
        with self._translated("delete from"), contextlib.suppress(FileNotFoundError):
            self._system.rm_file(self._path(name))

    def _find(self, folder: str) -> dict[str, Any]:
        """Where there are real folders, fsspec takes one that it cannot list for an empty one."""
        if self._system.async_impl:
            return self._system.find(folder, detail=True)
        found = {}
        for details in self._system.ls(folder, detail=True):
            path = details["name"].rstrip("/")
            if details["type"] != "directory":
                found[path] = details
            elif path != folder:
                found |= self._find(path)
        return found

    def _path(self, name: str) -> str:
        return posixpath.join(self._root, name) if name else self._root

    @contextlib.contextmanager
    def _translated(self, action: str) -> Iterator[None]:
        try:
            yield
        except StorageError:
            raise
        except Exception as error:  # The errors of fsspec's back ends share no narrower base.
            cause = (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".")
            message = f"Cannot {action} {self.url}: {cause}."
            if _is_refusal(error):
                raise StorageError(f"{message} Check your credentials.") from error
            if isinstance(error, FileNotFoundError) or "Validation" in type(error).__name__:
                raise StorageError(f"{message} Check the URL.") from error
            raise Unreachable(f"{message} Check the connection, and try again.") from error


def _is_refusal(error: BaseException) -> bool:
    """Returns whether the server answered 401 or 403, or there are no credentials to show it.

    s3fs knows only some of these, and keeps botocore's error as the cause. gcsfs raises a plain
    `OSError` for 403, and an error with a `code` for 401. Over HTTP the cause has a `status`.
    """
    for cause in causes_of(error):
        fields = vars(cause)
        response = fields["response"] if isinstance(fields.get("response"), dict) else {}
        status = response.get("ResponseMetadata", {}).get("HTTPStatusCode")
        names = f"{type(cause).__name__} {response.get('Error', {}).get('Code')}"
        if (
            isinstance(cause, PermissionError)
            or (status or fields.get("status") or fields.get("code")) in (401, 403)
            or _CREDENTIAL_ERRORS.search(names)
            or str(cause).startswith("Forbidden")
        ):
            return True
    return False


def retried(action: Callable[[], Item]) -> Item:
    """Returns what `action` does, after a few more tries if the server is unreachable."""
    for delay in RETRY_DELAYS:
        try:
            return action()
        except Unreachable:
            time.sleep(delay)
    return action()


def in_parallel(action: Callable[[Item], object], items: Iterable[Item]) -> None:
    """Calls `action` on each item until one raises `OSError`, which is passed on.

    The threads are daemons, unlike an executor's, so a silent server cannot hold up an exit.
    """
    with ThreadPool(_THREADS) as pool:
        try:
            list(pool.imap_unordered(action, items))
        except OSError:
            pool.terminate()
            pool.join()  # The calls that have begun still use what the caller is about to close.
            raise


def _version(details: dict[str, Any]) -> str:
    when = next((details[key] for key in _TIME_KEYS if details.get(key)), 0)
    if isinstance(when, datetime.datetime):
        when = when.timestamp()
    version = next((details[key] for key in _VERSION_KEYS if details.get(key)), when)
    return f"{details.get('size')}:{version}"
