"""Finds which of a sample's files is at fault, since a decoder's error seldom names one."""

from __future__ import annotations

import os
import re
import traceback
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tfrobust.core.guards.causes import cause_of, explained, is_library
from tfrobust.core.guards.tfdata.keys import files_named
from tfrobust.faults import Fault, SampleId
from tfrobust.faults.inspectors import problem_of

_MOST_VALUES_SHOWN = 4
_PATH = re.compile(r"(?<=')[^']+(?=')|[^\s';]*/[^\s';]+")
_ADDRESS = re.compile(r"0x[0-9a-f]+")


def input_fault(
    sample: SampleId,
    error: Exception,
    value: Any,
    *,
    function: Callable[[Any], Any],
    others: Iterable[SampleId] = (),
    read: Sequence[str] = (),
    decoding: str | None = None,
) -> Fault:
    """Returns the fault of a sample on which a user's function raised.

    Args:
        sample: The sample.
        error: What the function raised.
        value: The function's input.
        function: The function. It is called again with other files, to find the bad one.
        others: Other samples, whose files are used for those calls.
        read: Files that the function reads, besides those of `sample`.
        decoding: The file that was being decoded, if that is known.
    """
    # A record or a line may refer to other files. If one of them is missing, the error names it.
    given = [*sample.files, *filter(os.path.isfile, files_named(tf.nest.flatten(value)))]
    cause, paths = cause_of(error), list(dict.fromkeys([*given, *read]))
    if not paths:
        message = f"element {sample.item}{_shown(value)}: {explained(error)}"
        return Fault(code="input_error", stage="read", message=message)
    culprit = (
        max((path for path in paths if path in cause), key=len, default=None)
        or decoding
        or _by_exchange(sample.files, cause, value, function, others)
        or file_in_use(error)
        or next(filter(problem_of, paths), paths[0])
    )
    return Fault(
        code="input_error",
        stage="decode" if "://" in culprit or os.path.isfile(culprit) else "read",
        path=culprit,
        related=tuple(path for path in paths if path != culprit),
        message=with_problem(culprit, explained(error)),
    )


def with_problem(path: str | None, cause: str) -> str:
    """Leads a library's error with what is wrong with its file, where that can be seen."""
    problem = path and problem_of(path)
    return f"{problem} ({cause})" if problem else cause


def file_in_use(error: BaseException) -> str | None:
    """Returns the file that `error` names, or that the library which raised it was reading."""
    if isinstance(error, tf.errors.OpError):
        return next(filter(os.path.isfile, _PATH.findall(cause_of(error))), None)
    if isinstance(error, OSError) and isinstance(error.filename, (str, bytes, os.PathLike)):
        return os.fsdecode(error.filename)
    for frame, _ in reversed(list(traceback.walk_tb(error.__traceback__))):
        if not is_library(frame.f_code.co_filename):
            break
        for name in ("filename", "path", "file", "fp", "self"):
            held = frame.f_locals.get(name)
            held = getattr(held, "__dict__", {}).get("filename", held)
            if isinstance(held, (str, os.PathLike)) and os.path.isfile(held):
                return os.fsdecode(held)
    return None


def _by_exchange(
    files: Sequence[str],
    cause: str,
    value: Any,
    function: Callable[[Any], Any],
    others: Iterable[SampleId],
) -> str | None:
    """Finds the bad file of a sample by replacing each file in turn with another sample's.

    Returns the file whose replacement ends the error, if there is exactly one.
    """

    def remains(old: str, new: str) -> bool:
        def exchange(leaf: Any) -> Any:
            if getattr(leaf, "dtype", None) not in (tf.string, object) and type(leaf) is not bytes:
                return leaf
            names = np.array(leaf.numpy() if tf.is_tensor(leaf) else leaf, object)
            names[names == os.fsencode(old)] = os.fsencode(new)
            return tf.constant(names, tf.string) if tf.is_tensor(leaf) else names

        try:
            function(tf.nest.map_structure(exchange, value, expand_composites=True))
        except Exception as error:
            return _ADDRESS.sub("", cause_of(error)) == _ADDRESS.sub("", cause)
        return False

    for other in others if len(files) > 1 else ():
        if len(other.files) == len(files):
            pairs = zip(files, other.files, strict=True)
            if len(suspects := [old for old, new in pairs if not remains(old, new)]) == 1:
                return suspects[0]
    return None


def _shown(value: Any) -> str:
    """Returns the value of a small element as text for a message, or "" for a large one."""
    leaves = tf.nest.flatten(value, expand_composites=True)
    if any(tf.is_tensor(leaf) and leaf.dtype == tf.variant for leaf in leaves):
        return ""
    arrays = [leaf.numpy() if tf.is_tensor(leaf) else leaf for leaf in leaves]
    if sum(map(np.size, arrays)) > _MOST_VALUES_SHOWN:
        return ""
    return f" ({', '.join(str(array)[:40] for array in arrays)})"
