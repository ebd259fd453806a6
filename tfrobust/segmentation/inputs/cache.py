"""A cache of decoded pixels, of bounded size."""

from __future__ import annotations

import collections
import dataclasses
import threading
from collections.abc import Callable, Hashable

import numpy as np

from tfrobust.segmentation.data import Sample

_STRIPES = 64
_BLOCK_BYTES = 2**25
_ALIGNMENT = 64


class PixelCache:
    """Keeps samples up to `limit` bytes. Thread-safe.

    The first samples to come stay for good: where an epoch reads more than fits, dropping the
    oldest would drop each one before it is wanted again. The rest of the memory holds those that
    were used last. The newest stays even if it passes the limit alone, since it is in memory anyway
    while it is cropped. A limit of 0 keeps nothing.

    Args:
        limit: The bytes of all pixels.
        turnover: How many of them to leave to the samples that were used last.
    """

    def __init__(self, limit: int, *, turnover: int = 0) -> None:
        self.nbytes = 0
        self._limit = limit
        self._room_to_stay = limit - turnover
        self._staying: dict[Hashable, Sample] = {}
        self._recent: collections.OrderedDict[Hashable, Sample] = collections.OrderedDict()
        self._block = np.empty(0, np.uint8)
        self._lock = threading.Lock()
        self._loading = [threading.Lock() for _ in range(_STRIPES)]

    def get(self, key: Hashable, load: Callable[[], Sample]) -> Sample:
        """Returns the sample of `key`. Threads that want the same one share one call of `load`."""
        if not self._limit:
            return load()
        with self._loading[hash(key) % _STRIPES]:
            with self._lock:
                if key in self._staying:
                    return self._staying[key]
                if key in self._recent:
                    self._recent.move_to_end(key)
                    return self._recent[key]
            sample = load()
            if self._admit(key, sample):
                image, mask = self._packed(sample.image), self._packed(sample.mask)
                sample = self._staying[key] = dataclasses.replace(sample, image=image, mask=mask)
            return sample

    def _admit(self, key: Hashable, sample: Sample) -> bool:
        """Makes room for a sample. Returns whether it stays; else it is now among the recent."""
        with self._lock:
            self.nbytes += _nbytes(sample)
            if stays := _nbytes(sample) <= self._room_to_stay:
                self._room_to_stay -= _nbytes(sample)
            else:
                self._recent[key] = sample
            while self.nbytes > self._limit and len(self._recent) > (0 if stays else 1):
                self.nbytes -= _nbytes(self._recent.popitem(last=False)[1])
            return stays

    def _packed(self, array: np.ndarray) -> np.ndarray:
        """Moves a small array into a large block, whose huge pages spare many page faults."""
        if array.nbytes > _BLOCK_BYTES // 8:
            return array
        with self._lock:
            if self._block.nbytes < array.nbytes:
                self._block = np.empty(_BLOCK_BYTES, np.uint8)
            place = self._block[: array.nbytes]
            self._block = self._block[array.nbytes + -array.nbytes % _ALIGNMENT :]
        packed = place.view(array.dtype).reshape(array.shape)
        packed[...] = array
        return packed


def _nbytes(sample: Sample) -> int:
    return sample.image.nbytes + sample.mask.nbytes
