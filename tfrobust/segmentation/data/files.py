"""Opens the files of a data set, and tells when one has changed."""

from __future__ import annotations

import errno
import json
import os
import stat
import time
from collections.abc import Callable
from typing import Any, BinaryIO, TypeVar

from tfrobust.segmentation.data.errors import BadFileError, bad_annotation

Result = TypeVar("Result")

TOO_DEEP = "is nested too deeply: the limit is about 1,000 levels"

_RETRY_DELAYS = (0.05, 0.2, 0.5)
_LASTING_ERRORS = {errno.ENOENT, errno.EACCES, errno.EPERM, errno.ELOOP, errno.ENOTDIR}


def read_file(path: str, use: Callable[[BinaryIO], Result]) -> Result:
    """Returns what `use` makes of the open file. A passing I/O error is tried again.

    Raises:
        BadFileError: The file cannot be read.
    """
    delays = iter(_RETRY_DELAYS)
    while True:
        try:
            with _open_regular(path) as file:
                return use(file)
        except OSError as error:
            delay = None if error.errno in _LASTING_ERRORS else next(delays, None)
            if delay is None:
                dangling = error.errno == errno.ENOENT and os.path.islink(path)
                reason = "the link leads nowhere" if dangling else error.strerror or str(error)
                raise BadFileError("unreadable", reason, "read") from None
            time.sleep(delay)


def read_bytes(path: str, most: int = -1) -> bytes:
    """Returns a file's content, or its first bytes."""
    return read_file(path, lambda file: file.read(most))


def parse_json(data: bytes, object_hook: Callable[[dict[str, Any]], Any] | None = None) -> Any:
    """Parses an annotation file. Raises `BadFileError` with the place of any damage."""
    try:
        return json.loads(data, object_hook=object_hook)
    except RecursionError:
        raise bad_annotation(f"the JSON {TOO_DEEP}") from None
    except ValueError as error:
        raise bad_annotation(f"the JSON does not parse: {error}") from None


def both_ends(path: str, size: int = 500_000) -> bytes:
    """Returns enough of a file to tell its kind by, or nothing if it cannot be read."""

    def read(file: BinaryIO) -> bytes:
        head = file.read(size)
        file.seek(max(len(head), os.path.getsize(path) - size))
        return head + file.read()

    try:
        return read_file(path, read)
    except BadFileError:
        return b""


def file_stamp(file: str | int) -> tuple[int, ...]:
    """Returns what changes when a file does, or nothing if it cannot be found."""
    try:
        found = os.stat(file)
    except OSError:
        return ()
    return found.st_dev, found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns


def relative(path: str, top: str) -> str:
    """Returns a path as seen from the folder `top`."""
    inside = os.path.join(top, "")
    return path[len(inside) :] if path.startswith(inside) else os.path.relpath(path, top)


def _open_regular(path: str) -> BinaryIO:
    if not stat.S_ISREG(os.stat(path).st_mode):  # Opening a named pipe would wait for ever.
        raise BadFileError("unreadable", "this is a pipe, device or folder, not a file", "read")
    return open(path, "rb")
