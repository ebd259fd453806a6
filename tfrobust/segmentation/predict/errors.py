"""Errors of export and loading, and short accounts of the errors behind them."""

from __future__ import annotations

import re

from tfrobust.faults import UsageError, printable

_LONGEST = 300
_COLOUR = re.compile(r"\x1b\[\d*m")


class ExportError(UsageError):
    """A model cannot be converted to ONNX, or the result fails verification."""


def first_line(error: BaseException) -> str:
    """Returns the line of a library's error that names the cause."""
    text = _COLOUR.sub("", str(error)).split("Full object config")[0]
    lines = [line.strip() for line in text.splitlines()]
    framing = ("in user code", "File ", "Exception encountered when calling")
    causes = [line for line in lines if re.match(r"\w+Error: ", line)]
    others = [line for line in lines if line and not line.startswith(framing)]
    return printable([*causes, *others, type(error).__name__][0][:_LONGEST])
