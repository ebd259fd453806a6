"""The exceptions of this package, and what they say of a failed write."""

from __future__ import annotations

import contextlib
import errno
import os
from collections.abc import Iterator

NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class StorageError(OSError):
    """A folder or URL cannot be used. The message has the cause and the remedy."""


class InUse(StorageError):
    """Another run holds a folder or URL."""


def cannot_write(path: str | os.PathLike[str], error: OSError) -> StorageError:
    """Returns what to tell the user of a failure to write `path`."""
    cause = "a file is in the way" if isinstance(error, FileExistsError) else error.strerror
    remedy = "Choose another place"
    if error.errno in NO_ROOM:
        cause, remedy = os.strerror(error.errno), "Make room, and run the same command again"
    return StorageError(f"Cannot write {path}: {cause}. {remedy}.")


@contextlib.contextmanager
def explaining_full_disk(path: str | os.PathLike[str]) -> Iterator[None]:
    """Raises `StorageError` if the block finds no room for `path`, however a library words that."""
    try:
        yield
    except StorageError:
        raise
    except Exception as error:
        for cause in causes_of(error):
            if isinstance(cause, OSError) and cause.errno in NO_ROOM:
                raise cannot_write(path, cause) from error
        raise


def causes_of(error: BaseException | None) -> Iterator[BaseException]:
    """Yields `error`, and each error that led to it."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__
