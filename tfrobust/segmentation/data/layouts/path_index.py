"""Finds the file that a path in an annotation or a list means, wherever it was written."""

from __future__ import annotations

import collections
import re
from typing import Generic, TypeVar

from tfrobust.segmentation.data.layouts.folder_names import normal

Value = TypeVar("Value")

_SEPARATORS = re.compile(r"[/\\]+")


class PathIndex(Generic[Value]):
    """Looks values up by the longest ending that a written path shares with theirs."""

    def __init__(self) -> None:
        self._by_ending: dict[str, list[Value]] = collections.defaultdict(list)

    def add(self, path: str, value: Value) -> None:
        """Files `value` under a relative path. All paths of one value are added in a row."""
        for ending in _endings(path):
            values = self._by_ending[ending]
            if not values or values[-1] is not value:
                values.append(value)

    def find(self, written: str) -> list[Value]:
        """Returns the values that fit best. The path may be absolute, or of Windows."""
        return next(filter(None, map(self._by_ending.get, _endings(written))), [])


def _endings(path: str) -> list[str]:
    parts = _SEPARATORS.split(normal(path))[-8:]
    return ["/".join(parts[start:]) for start in range(len(parts))]
