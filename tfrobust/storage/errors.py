"""The exception of this package."""

from __future__ import annotations

import os


class StorageError(OSError):
    """A folder or URL cannot be used. The message has the cause and the remedy."""


def cannot_write(path: str | os.PathLike[str], error: OSError) -> StorageError:
    """Returns what to tell the user of a failure to write `path`."""
    cause = "a file is in the way" if isinstance(error, FileExistsError) else error.strerror
    return StorageError(f"Cannot write {path}: {cause}. Choose another place.")
