"""A cache of decoded pixels, of bounded size."""

from __future__ import annotations

import collections
import threading
from collections.abc import Callable, Hashable
from typing import Generic, Protocol, TypeVar

_STRIPES = 64


class Weighed(Protocol):
    """A value that knows how much memory it holds."""

    @property
    def nbytes(self) -> int: ...


Value = TypeVar("Value", bound=Weighed)


class PixelCache(Generic[Value]):
    """Keeps the values that were used last, up to `limit` bytes. Thread-safe.

    The newest value stays even if it passes the limit alone, since it is in memory anyway while
    it is cropped. A limit of 0 keeps nothing.
    """

    def __init__(self, limit: int) -> None:
        self.nbytes = 0
        self._limit = limit
        self._values: collections.OrderedDict[Hashable, Value] = collections.OrderedDict()
        self._lock = threading.Lock()
        self._loading = [threading.Lock() for _ in range(_STRIPES)]

    def get(self, key: Hashable, load: Callable[[], Value]) -> Value:
        """Returns the value of `key`. Threads that want the same one share one call of `load`."""
        if not self._limit:
            return load()
        with self._loading[hash(key) % _STRIPES]:
            with self._lock:
                if key in self._values:
                    self._values.move_to_end(key)
                    return self._values[key]
            value = load()
            with self._lock:
                self._values[key] = value
                self.nbytes += value.nbytes
                while self.nbytes > self._limit and len(self._values) > 1:
                    self.nbytes -= self._values.popitem(last=False)[1].nbytes
            return value
