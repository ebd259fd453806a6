"""The exception of this package."""


class StorageError(OSError):
    """A folder or URL cannot be used. The message has the cause and the remedy."""
