"""Keeps arrays that are dear to compute: in memory up to a limit, and on disk past it."""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable, Sequence

import numpy as np

from tfrobust.segmentation.data.spill import SpillFile

_STRIPES = 64


class ArrayStore:
    """Thread-safe. Where the disk is full too, arrays are computed again."""

    def __init__(self, limit: int) -> None:
        self._room = limit
        self._disk = SpillFile()
        self._kept: dict[Hashable, list[Callable[[], np.ndarray]]] = {}
        self._lock = threading.Lock()
        self._computing = [threading.Lock() for _ in range(_STRIPES)]

    def get(self, key: Hashable, compute: Callable[[], Sequence[np.ndarray]]) -> list[np.ndarray]:
        """Returns the arrays of `key`. Threads that want the same ones share one computation."""
        with self._computing[hash(key) % _STRIPES]:
            if key in self._kept:
                return [each() for each in self._kept[key]]
            arrays = list(compute())
            kept = [each for each in map(self._keep, arrays) if each is not None]
            if len(kept) == len(arrays):
                self._kept[key] = kept
            return arrays

    def _keep(self, array: np.ndarray) -> Callable[[], np.ndarray] | None:
        with self._lock:
            if array.nbytes <= self._room:
                self._room -= array.nbytes
                return lambda: array
        return self._disk.write(array)
