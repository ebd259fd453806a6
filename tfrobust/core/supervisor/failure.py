"""Explains why a process ended. That decides whether to restart it, and to suspect a file."""

from __future__ import annotations

import dataclasses
import enum
import json
import re
import signal
from pathlib import Path

from tfrobust.faults.text import one_line

_PASSING_ERRORS = {"MemoryError", "BrokenProcessPool"}
_PEER_ERRORS = {"UnavailableError", "AbortedError", "DeadlineExceededError", "CancelledError"}
_PEER_WORDS = re.compile(r"collective|coordination service|nccl|grpc|socket closed", re.IGNORECASE)
# TensorFlow reports most failures of a device as `InternalError`, and the rest as these do.
_DEVICE_ERRORS = {"InternalError", "UnknownError", "FailedPreconditionError", "DataLossError"}
_DEVICE_LINE = re.compile(
    r"^.*(CUDA_ERROR_|CUDA error|_STATUS_EXECUTION_FAILED|\b(GPU|TPU|device)\b.*(lost|halt)).*",
    re.IGNORECASE | re.MULTILINE,
)
_BY_SIGNAL = 128


class Kind(enum.IntEnum):
    """How a worker failed. Where several fail together, the first kind here is the root cause."""

    KILLED = enum.auto()  # SIGKILL: from outside, or the out-of-memory killer.
    DISTURBED = enum.auto()  # Frozen, asked to end, out of memory, or without its device.
    CRASHED = enum.auto()
    FINAL = enum.auto()  # A mistake, a bug or a fault limit.
    ABORTED = enum.auto()  # A crash, but also how TensorFlow leaves a broken cluster.
    HUNG = enum.auto()
    LOST_PEER = enum.auto()


@dataclasses.dataclass(frozen=True)
class Failure:
    """Why a worker failed, and the exit status that the supervisor returns if it gives up."""

    kind: Kind
    cause: str
    status: int = 1

    @property
    def is_termination(self) -> bool:
        """Whether SIGTERM ended the worker."""
        return self.status == _BY_SIGNAL + signal.SIGTERM


@dataclasses.dataclass(frozen=True)
class Ending:
    """How a Python process ended, as `startup/sitecustomize.py` recorded it.

    Attributes:
        pid: Its process id. If a shell started it, this is not the worker's own id.
        ended: Whether it began a normal exit, as opposed to a crash.
        kinds: The names of the class of its uncaught exception, and of that class's bases.
        message: The text of that exception.
    """

    pid: int | None = None
    ended: bool = False
    kinds: tuple[str, ...] = ()
    message: str = ""

    @classmethod
    def read(cls, path: Path) -> Ending:
        """Returns the record at `path`, which is blank for a program other than Python."""
        try:
            stored = json.loads(path.read_bytes())
        except (OSError, ValueError):
            return cls()
        return cls(**{**stored, "kinds": tuple(stored["kinds"])})


def explain_exit(code: int, ending: Ending, final_message: str | None) -> Failure:
    """Returns the failure that a non-zero return code stands for."""
    status = code if code > 0 else _BY_SIGNAL - code
    if final_message is not None and (0 < code < _BY_SIGNAL or ending.ended):
        return Failure(Kind.FINAL, one_line(final_message), code if code > 0 else 1)
    if ending.kinds:
        return _explain_exception(ending, code if code > 0 else 1)
    if status == _BY_SIGNAL + signal.SIGINT:
        return Failure(Kind.FINAL, "interrupted", status)
    if status - _BY_SIGNAL in list(signal.Signals):
        return _explain_signal(signal.Signals(status - _BY_SIGNAL), status)
    if status == 2 or (status == 1 and ending.ended):
        return Failure(Kind.FINAL, f"exited with status {status}", status)
    kind = Kind.DISTURBED if ending.ended else Kind.CRASHED
    return Failure(kind, f"exited with status {status}", status)


def _explain_exception(ending: Ending, status: int) -> Failure:
    kinds = set(ending.kinds)
    cause = one_line(f"raised {ending.kinds[0]}: {ending.message}")[:200].rstrip(": ")
    if "KeyboardInterrupt" in kinds:
        return Failure(Kind.FINAL, "interrupted", _BY_SIGNAL + signal.SIGINT)
    if kinds & _PASSING_ERRORS:
        return Failure(Kind.DISTURBED, cause, status)
    if kinds & _DEVICE_ERRORS and (line := _DEVICE_LINE.search(ending.message)):
        return Failure(Kind.DISTURBED, f"lost its device: {one_line(line[0])[:200]}", status)
    if kinds & _PEER_ERRORS or ("OpError" in kinds and _PEER_WORDS.search(ending.message)):
        return Failure(Kind.LOST_PEER, cause, status)
    is_internal = {"InternalError", "OpError"} <= kinds
    return Failure(Kind.DISTURBED if is_internal else Kind.FINAL, cause, status)


def _explain_signal(number: signal.Signals, status: int) -> Failure:
    if number == signal.SIGKILL:
        return Failure(Kind.KILLED, "was killed by SIGKILL, perhaps for lack of memory", status)
    if number == signal.SIGABRT:
        return Failure(Kind.ABORTED, "crashed with SIGABRT", status)
    if number in (signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGTRAP):
        return Failure(Kind.CRASHED, f"crashed with {number.name}", status)
    return Failure(Kind.DISTURBED, f"was ended by {number.name}", status)
