"""Reuses the memory of batches, since allocating new pages takes longer than filling them."""

from __future__ import annotations

import collections
import math
import weakref
from collections.abc import Sequence

import numpy as np
from numpy.typing import DTypeLike

# TensorFlow uses an array with this alignment as it is, and copies any other.
_ALIGNMENT = 64


class Buffers:
    """A pool of arrays. One returns to the pool when no array or tensor uses it. Thread-safe.

    Args:
        size: The size of a pooled array, in bytes. A larger array is allocated apart.
        spare: How many unused buffers to keep.
    """

    def __init__(self, size: int, spare: int) -> None:
        self._size = size
        self._free: collections.deque[np.ndarray] = collections.deque(maxlen=spare)

    def empty(self, shape: Sequence[int], dtype: DTypeLike) -> np.ndarray:
        """Returns an array whose values are not set."""
        size = math.prod(shape) * np.dtype(dtype).itemsize
        if size > self._size:
            return _aligned(size).view(dtype).reshape(shape)
        try:
            memory = self._free.pop()
        except IndexError:
            memory = _aligned(self._size)
        # Through a memoryview, so that every view keeps `lent` alive, and not only `memory`.
        lent = np.frombuffer(memory.data, np.uint8)
        weakref.finalize(lent, self._free.append, memory)
        return lent[:size].view(dtype).reshape(shape)


def _aligned(size: int) -> np.ndarray:
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT
    return memory[start : start + size]
