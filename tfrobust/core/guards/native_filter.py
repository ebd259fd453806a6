"""The process behind `native_log`. It is run as a script, and imports nothing of ours."""

from __future__ import annotations

import collections
import contextlib
import os
import re
import select
import signal
import socket
import time

# Orders come among the log's own packets, none of which begins with a zero byte.
HANDLED, FLUSH, WRITE_TO = b"\0handled ", b"\0flush", b"\0write to"

_HOLD_SECONDS = 10.0
_LONGEST_PACKET = 2**18
_LONGEST_CAUSE = 48
_ABOUT_AN_ERROR = re.compile(
    rb"^(?:[IWE]\d{4} |[\d:. -]+ [IWE] )[^\n]*?"
    rb"(?:OP_REQUIRES|item cancelled|[A-Z]{2}[A-Z_]+: |(?P<decoder>png|jpeg|gif)\w*\.cc)"
)
# What differs between two errors of one kind: numbers, addresses and the names of files.
_PARTICULARS = re.compile(rb"(?<!\S)\S*/\S*|0x[0-9a-f]+|-?\d+|\s+")
_ALWAYS_HANDLED = (
    b"The given optional does not have a value",  # A sample that an earlier guard has dropped.
    b"item cancelled. Key hash",  # A replica that waited for one which has raised.
    b"Operation was cancelled for BufRendezvous",  # The same, inside a reduction.
)


class Filter:
    """Writes packets to standard error, but for the warnings about errors that are handled."""

    def __init__(self) -> None:
        self.held: collections.deque[tuple[float, bytes]] = collections.deque()
        self._causes = {_PARTICULARS.sub(b"", each) for each in _ALWAYS_HANDLED}

    def take(self, packet: bytes) -> None:
        """Deals with one write to the log."""
        if not _ABOUT_AN_ERROR.match(packet):
            _write(packet)
        elif not self._is_handled(packet):
            self.held.append((time.monotonic() + _HOLD_SECONDS, packet))

    def learn(self, cause: bytes) -> None:
        """Drops the warnings about `cause`, from now on."""
        cause = _PARTICULARS.sub(b"", cause)[:_LONGEST_CAUSE]
        if cause and cause not in self._causes:
            self._causes.add(cause)
            self.held = collections.deque(
                each for each in self.held if not self._is_handled(each[1])
            )

    def release(self, until: float) -> None:
        """Writes the warnings that are due by this time."""
        while self.held and self.held[0][0] <= until:
            _write(self.held.popleft()[1])

    def _is_handled(self, packet: bytes) -> bool:
        found, text = _ABOUT_AN_ERROR.match(packet), _PARTICULARS.sub(b"", packet)
        decoder = found and found["decoder"]  # It has words of its own for the error.
        return any(
            cause in text or (decoder and decoder in cause.lower()) for cause in self._causes
        )


def _write(packet: bytes) -> None:
    with contextlib.suppress(OSError), open(2, "wb", closefd=False) as stream:
        stream.write(packet)


def main() -> None:
    """Filters what arrives on standard input, until the other end is closed."""
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1):
        signal.signal(number, signal.SIG_IGN)
    channel, log = socket.socket(fileno=0), Filter()
    while True:
        log.release(time.monotonic())
        if not select.select([channel], [], [], 1 if log.held else None)[0]:
            continue
        packet, descriptors, *_ = socket.recv_fds(channel, _LONGEST_PACKET, 1)
        if packet in (FLUSH, b""):
            log.release(float("inf"))
        elif packet == WRITE_TO:
            os.dup2(descriptors[0], 2)
        elif packet.startswith(HANDLED):
            log.learn(packet.removeprefix(HANDLED))
        else:
            log.take(packet)
        for descriptor in descriptors:
            os.close(descriptor)
        if not packet:
            return


if __name__ == "__main__":
    main()
