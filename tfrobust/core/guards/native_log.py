"""Keeps TensorFlow's C++ warnings for a fault that is handled off the terminal.

They are written before anyone can know that the fault will be handled. So C's `stderr`, but not
Python's, is pointed at a small process that holds such a warning back for a moment, and drops it
if it is then told of the fault. It is a process so that the last words of a crash still come out.
TensorFlow's own log level is no help, since it is read once, before a script imports tfrobust.
This needs the GNU C library; elsewhere the warnings are shown.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import platform
import socket
import subprocess
import sys
import threading
from collections.abc import Iterator

from tfrobust.core.guards import native_filter
from tfrobust.core.guards.causes import first_line

_LONGEST_FLUSH = 2.0


class _Stream(ctypes.Structure):
    """The start of a `FILE`, as `bits/types/struct_FILE.h` fixes it.

    The stream itself is changed, since TensorFlow's older logger keeps its own pointer to it.
    """

    _fields_ = (("flags", ctypes.c_int), ("links", ctypes.c_void_p * 13), ("fileno", ctypes.c_int))


class _Redirection:
    """The state of C's `stderr`, of which a process has one."""

    def __init__(self) -> None:
        self.users = 0
        self.lock = threading.RLock()
        self.channel: socket.socket | None = None
        self._descriptor: int | None = None

    def start(self) -> None:
        # Each write arrives as one packet, so a warning stays whole with its stack trace.
        ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        with theirs:
            command = [sys.executable, "-I", "-S", native_filter.__file__]
            self._process = subprocess.Popen(
                command, stdin=theirs.fileno(), stdout=subprocess.DEVNULL, start_new_session=True
            )
        if self._descriptor is None:  # It is never closed, since a thread may be writing to it.
            self._descriptor = os.dup(2)
            os.register_at_fork(after_in_child=self._forget)
        os.dup2(ours.fileno(), self._descriptor, inheritable=False)
        self._stderr = ctypes.POINTER(_Stream).in_dll(ctypes.CDLL(None), "stderr").contents
        self._original = self._stderr.fileno
        self._stderr.fileno, self.channel = self._descriptor, ours

    def send(self, order: bytes, *descriptors: int) -> None:
        if (channel := self.channel) is not None:
            with contextlib.suppress(OSError):
                socket.send_fds(channel, [order], descriptors)

    def flush(self) -> None:
        """Waits until all that was held back has been written."""
        ours, theirs = socket.socketpair()
        with ours, contextlib.suppress(TimeoutError):
            with theirs:
                self.send(native_filter.FLUSH, theirs.fileno())
            ours.settimeout(_LONGEST_FLUSH)
            ours.recv(1)

    def stop(self) -> None:
        if self.channel is not None:
            self._forget()
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(_LONGEST_FLUSH)

    def _forget(self) -> None:
        if self.channel is not None and self._descriptor is not None:
            self._stderr.fileno = self._original
            os.dup2(2, self._descriptor, inheritable=False)
            self.channel.close()
            self.channel = None


_redirection = _Redirection()


@contextlib.contextmanager
def filtered() -> Iterator[None]:
    """Returns the block in which `handled` has an effect. Blocks may overlap."""
    is_wanted = (
        os.environ.get("TF_CPP_MIN_LOG_LEVEL") != "3" and "TFROBUST_VERBOSE" not in os.environ
    )
    with _redirection.lock:
        _redirection.users += 1
        if is_wanted and _redirection.channel is None and platform.libc_ver()[0] == "glibc":
            with contextlib.suppress(OSError):
                _redirection.start()
        _redirection.send(native_filter.WRITE_TO, 2)
    try:
        yield
    finally:
        with _redirection.lock:
            _redirection.users -= 1
            (_redirection.flush if _redirection.users else _redirection.stop)()


def handled(error: BaseException) -> None:
    """Drops the warnings that TensorFlow has written, or will write, about errors like this."""
    _redirection.send(native_filter.HANDLED + first_line(error).encode(errors="replace"))
