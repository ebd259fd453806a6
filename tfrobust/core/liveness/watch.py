"""What a training process tells its supervisor. Without one, every call here does nothing.

The supervisor names a folder in an environment variable. Each process keeps two small files there,
which survive a crash: its `Status`, and its `Journal` of unfinished reads.
"""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path

from tfrobust.core.liveness.journal import Journal
from tfrobust.core.liveness.status import FINAL_NAME, FOLDER_VARIABLE, Mode, StatusWriter


class _Channel:
    """The files through which this process reports."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.status = StatusWriter(folder)
        self.journal = Journal(folder)
        self.enclosing = threading.local()


def _connect() -> None:
    global _channel
    _channel = None
    if folder := os.environ.get(FOLDER_VARIABLE):
        with contextlib.suppress(OSError):
            _channel = _Channel(Path(folder))


_channel: _Channel | None = None
_connect()
if _channel is not None:
    os.register_at_fork(after_in_child=_connect)


def supervised() -> bool:
    """Returns whether a supervisor started this process."""
    return bool(os.environ.get(FOLDER_VARIABLE))


def beat(progress: int | None = None) -> None:
    """Sends a heartbeat. After a training step, `progress` is the global step."""
    if _channel is not None:
        _channel.status.beat(step=progress)


def saved(progress: int) -> None:
    """Reports that the checkpoint of a global step is on disk, which counts as progress."""
    if _channel is not None:
        _channel.status.beat(saved=progress)


def watching() -> contextlib.AbstractContextManager[None]:
    """Marks a loop that calls `beat`. In it, silence for the hang timeout counts as a hang."""
    return contextlib.nullcontext() if _channel is None else _channel.status.during(Mode.WATCHING)


def may_be_slow() -> contextlib.AbstractContextManager[None]:
    """Marks work that may be silent for long, such as a first compile."""
    return (
        contextlib.nullcontext() if _channel is None else _channel.status.during(Mode.MAY_BE_SLOW)
    )


def begin_read(paths: Sequence[str]) -> int:
    """Reports that a sample's files are being read. Returns the token for `end_read`.

    A read of some of the files of an unfinished read is a part of that read, and a crash is blamed
    on the part. The call waits while a suspect is read alone.

    Raises:
        FaultError: If the files are known to stop the process. Its code is `decoder_crash` or
            `out_of_memory`.
    """
    if _channel is None:
        return 0
    return _channel.journal.begin(paths, getattr(_channel.enclosing, "token", 0))


def end_read(token: int) -> None:
    """Ends a read, whether it failed or not. Any thread may call this, and more than once."""
    if _channel is not None and _channel.journal.end(token):
        _channel.status.beat()


@contextlib.contextmanager
def reading(paths: Sequence[str]) -> Iterator[None]:
    """Reports the block as a read of `paths`. If blocks nest, the innermost is blamed."""
    if _channel is None:
        yield
        return
    enclosing = _channel.enclosing
    outer = getattr(enclosing, "token", 0)
    token = enclosing.token = begin_read(paths)
    try:
        yield
    finally:
        enclosing.token = outer
        end_read(token)


def final(message: str) -> None:
    """Reports that this process ends at a fault limit or a mistake, so a restart is useless."""
    if _channel is not None:
        with contextlib.suppress(OSError):
            (_channel.folder / FINAL_NAME).write_text(message, "utf-8", "backslashreplace")
