"""Reads the cause out of an exception, and tells a fault in the data from a bug in the code."""

from __future__ import annotations

import re
import sysconfig
from pathlib import Path

import tensorflow as tf

# No sample can cause these, so skipping one would only hide them.
BUGS = (NameError, ImportError, SyntaxError, NotImplementedError)
_BUG_NAMES = (*(bug.__name__ for bug in BUGS), "UnboundLocalError", "ModuleNotFoundError")
_STOP_NAMES = ("KeyboardInterrupt", "SystemExit")
_LOST_DEVICE = (tf.errors.AbortedError, tf.errors.CancelledError, tf.errors.InternalError)

_TRACEBACK = "\nTraceback (most recent call last)"
_NOISE = re.compile(
    r"\{\{function_node [^}]*\}\}|\[\[.*?\]\]|\[Op:\w+\]( name: ?)?|Graph execution error:"
    r"|Error in user-defined function passed to \S+ transformation with iterator: \S+"
    r"|^Detected at node .*|^<stack traces unavailable>|^  File \".*|^    .*"
    r"|^Exception encountered when calling .*|\x1b\[\d*m",
    re.MULTILINE,
)


def is_library(source_file: str) -> bool:
    """Returns whether code is from Python itself or a package, and so not the user's own."""
    folders = sysconfig.get_path("stdlib"), str(Path(__file__).parents[1])
    return "-packages" in source_file or source_file.startswith((*folders, "<frozen"))


def python_error_name(error: BaseException) -> str | None:
    """Returns the class of the Python exception that a `py_function` turned into `error`."""
    if isinstance(error, tf.errors.OpError) and _TRACEBACK in error.message:
        return cause_of(error).partition(":")[0]
    return None


def is_bug(error: BaseException) -> bool:
    """Returns whether an error in an input pipeline must be raised rather than skipped."""
    return isinstance(error, BUGS + _LOST_DEVICE) or (
        python_error_name(error) in _BUG_NAMES + _STOP_NAMES
    )


def cause_of(error: BaseException) -> str:
    """Returns what went wrong in one line, without TensorFlow's graph and node names."""
    if not isinstance(error, tf.errors.OpError):
        return f"{type(error).__name__}: {error}"
    text = error.message.split(_TRACEBACK)[0].split("Arguments received by")[0]
    lines = (line.strip() for line in _NOISE.sub("", text).splitlines())
    return " ".join(dict.fromkeys(filter(None, lines))) or type(error).__name__
