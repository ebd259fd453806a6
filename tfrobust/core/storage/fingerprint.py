"""A cheap digest that tells whether a set of files has changed."""

from __future__ import annotations

import hashlib
import os
import stat
from collections.abc import Iterable

_EDGE_BYTES = 4096


def fingerprint_files(paths: Iterable[str | bytes | os.PathLike[str]]) -> str:
    """Returns a digest of the base names, sizes, and first and last 4 KiB of `paths`.

    It ignores their order, folder and times, so it survives a copy to another machine. What is
    missing, unreadable or not a regular file counts by its name alone.
    """
    digests = sorted(_digest(os.fsencode(path)) for path in paths)
    return hashlib.sha256(b"".join(digests)).hexdigest()


def _digest(path: bytes) -> bytes:
    return hashlib.sha256(os.path.basename(path) + b"\0" + _edges(path)).digest()


def _edges(path: bytes) -> bytes:
    try:
        status = os.stat(path)
        if not stat.S_ISREG(status.st_mode):
            return b""
        with open(path, "rb", buffering=0) as file:
            head = file.read(_EDGE_BYTES)
            file.seek(max(_EDGE_BYTES, status.st_size - _EDGE_BYTES))
            return b"%d\0%b%b" % (status.st_size, head, file.read(_EDGE_BYTES))
    except (OSError, ValueError):
        return b""
