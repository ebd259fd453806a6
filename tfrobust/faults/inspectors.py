"""Second opinions on files, from parts of the package that know their formats.

The core knows nothing about images. It asks here only once a sample has failed.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Protocol


class Inspector(Protocol):
    """Knows one family of formats."""

    def problem_of(self, path: str) -> str | None:
        """Returns what is wrong with a file, if it is of this family and something is."""

    def labels_among(self, paths: Sequence[str]) -> str | None:
        """Returns the one of a sample's files that holds its labels, if that can be told."""


INSPECTORS: list[Callable[[], Inspector]] = []
"""Functions that load an inspector."""


def problem_of(path: str) -> str | None:
    """Returns what the first inspector to know finds wrong with a file."""
    return next(filter(None, (load().problem_of(path) for load in INSPECTORS)), None)


def labels_among(paths: Sequence[str]) -> str | None:
    """Returns the file that holds a sample's labels, if an inspector can tell."""
    return next(filter(None, (load().labels_among(paths) for load in INSPECTORS)), None)
