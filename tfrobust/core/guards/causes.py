"""Turns an exception into a short cause, and tells bad data from a bug in the code."""

from __future__ import annotations

import builtins
import os
import re
import sysconfig
import traceback
from collections.abc import Sequence
from pathlib import Path

import tensorflow as tf

from tfrobust.faults import TooManyFaults

# No sample can cause these, so skipping one would only hide them.
BUGS = (NameError, ImportError, SyntaxError, NotImplementedError)
_BUG_NAMES = (*(bug.__name__ for bug in BUGS), "UnboundLocalError", "ModuleNotFoundError")
# A typo raises these, but so may a bad sample, such as a label that is missing from a table.
_TYPO_ERRORS = (AttributeError, IndexError, KeyError, TypeError)
_STOP_NAMES = ("KeyboardInterrupt", "SystemExit")
_RUN_ENDING_ERRORS = (
    TooManyFaults,
    InterruptedError,
)  # A wait for the storage may end in one of these.
_LOST_DEVICE = (tf.errors.AbortedError, tf.errors.CancelledError, tf.errors.InternalError)

_TRACEBACK = "\nTraceback (most recent call last)"
_FRAME = re.compile(r'File "(.+)", line (\d+), in .*\n(?: {4}(.*))?')
_NOISE = re.compile(
    r"\{\{function_node [^}]*\}\}|\[\[.*?\]\]|\[Op:\w+\]( name: ?)?|Graph execution error:"
    r"|Error in user-defined function passed to \S+ transformation with iterator: \S+"
    r"|^Detected at node .*|^<stack traces unavailable>|^  File \".*|^    .*"
    r"|\d+ root error\(s\) found\.|^ +\(\d+\) [A-Z_]+:|\d+ successful operations\."
    r"|\d+ derived errors ignored\."
    r"|^Exception encountered when calling .*|\x1b\[\d*m",
    re.MULTILINE,
)


def is_library(source_file: str) -> bool:
    """Returns whether code is from Python itself or a package, and so not the user's own."""
    folders = sysconfig.get_path("stdlib"), str(Path(__file__).parents[2]) + os.sep
    return "-packages" in source_file or source_file.startswith((*folders, "<frozen"))


def python_error_name(error: BaseException) -> str | None:
    """Returns the class of the Python exception that a `py_function` turned into `error`."""
    if isinstance(error, tf.errors.OpError) and _TRACEBACK in error.message:
        return cause_of(error).partition(":")[0]
    return None


def is_bug(error: BaseException) -> bool:
    """Returns whether an error in an input pipeline must be raised rather than skipped."""
    return isinstance(error, BUGS + _LOST_DEVICE + _RUN_ENDING_ERRORS) or (
        python_error_name(error) in _BUG_NAMES + _STOP_NAMES
    )


def may_be_typo(error: BaseException | None) -> bool:
    """Returns whether an error is of a kind that a typo causes more often than a bad file."""
    names = [each.__name__ for each in _TYPO_ERRORS]
    return isinstance(error, _TYPO_ERRORS) or (
        error is not None and python_error_name(error) in names
    )


def are_one_bug(errors: Sequence[BaseException | None]) -> bool:
    """Returns whether several samples failed on the same line in the same way, as with a bug."""

    def likeness(error: BaseException | None) -> tuple[str, str] | None:
        if error is None or isinstance(error, OSError) or not (line := _users_line(error)):
            return None
        name = python_error_name(error) or type(error).__name__
        if issubclass(getattr(builtins, name, Exception), OSError):
            return None
        return name if may_be_typo(error) else cause_of(error), line

    return len(kinds := set(map(likeness, errors))) == 1 and None not in kinds


def cause_of(error: BaseException) -> str:
    """Returns what went wrong in one line, without TensorFlow's graph and node names."""
    return " ".join(_lines(error))


def first_line(error: BaseException) -> str:
    """Returns how the cause begins, which is also in TensorFlow's own log of the error."""
    return _lines(error)[0].splitlines()[0]


def explained(error: BaseException) -> str:
    """Returns the cause. If the error may be a typo, the user's line of code is added."""
    line = may_be_typo(error) and _users_line(error)
    return f"{cause_of(error)} ({line})" if line else cause_of(error)


def traceback_of(error: BaseException) -> str:
    """Returns the Python traceback of an error, also where TensorFlow has wrapped it."""
    if isinstance(error, tf.errors.OpError):
        _, heading, frames = error.message.partition(_TRACEBACK)
        return (heading + frames.split("\n\t [[")[0]).strip().replace("\n\n", "\n")
    return "".join(traceback.format_exception(error)).strip()


def without_frames(error: BaseException) -> BaseException:
    """Takes the stack frames off an error that is kept. Its Python traceback stays, as text.

    Frames keep all that their callers held: whole batches, and iterators with their threads.
    """
    if error.__traceback__ is not None:
        is_op_error = isinstance(error, tf.errors.OpError)
        error.__cause__ = None if is_op_error else Exception(f"\n{traceback_of(error)}")
        error.__context__ = error.__traceback__ = None
    return error


def _users_line(error: BaseException) -> str | None:
    frames = _FRAME.findall(traceback_of(error))
    own = [frame for frame in frames if not is_library(frame[0])] or frames
    return "{}, line {}: {}".format(Path(own[-1][0]).name, *own[-1][1:]) if own else None


def _lines(error: BaseException) -> list[str]:
    if not isinstance(error, tf.errors.OpError):
        return [f"{type(error).__name__}: {error}"]
    text = error.message.split(_TRACEBACK)[0].split("Arguments received by")[0]
    lines = (line.strip() for line in _NOISE.sub("", text).splitlines())
    return list(dict.fromkeys(filter(None, lines))) or [type(error).__name__]
