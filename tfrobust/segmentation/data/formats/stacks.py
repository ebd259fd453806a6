"""Keeps what was learned of a whole stack, so that each further slice costs only itself."""

from __future__ import annotations

import collections
import contextlib
import io
import pickle
import shutil
import tempfile
import threading
from collections.abc import Callable, Sequence
from typing import IO, Any, BinaryIO, TypeVar

from tfrobust.segmentation.data.files import file_stamp
from tfrobust.segmentation.data.formats.decoded_file import DecodedFile

Page = TypeVar("Page")
_Stamp = tuple[int, ...]

_MEMORY_BYTES = 2**29
_OBJECT_BYTES = 512
_DECODINGS_BEFORE_DISK = 3
_DISK_LEFT_FREE = 2**32


class StackCache:
    """Holds the latest stacks in memory. Thread-safe.

    Shuffled slices of many large volumes would each cost a whole volume, so one that has had to
    be decoded again and again moves to a temporary file, which ends with the process.
    """

    def __init__(self, memory_bytes: int) -> None:
        self._memory_bytes = memory_bytes
        self._held: collections.OrderedDict[_Stamp, tuple[Sequence[Any], int]]
        self._held = collections.OrderedDict()
        self._used = 0
        self._decodings: collections.Counter[_Stamp] = collections.Counter()
        self._on_disk: dict[_Stamp, list[int]] = {}
        self._disk: IO[bytes] | None = None
        self._lock = threading.Lock()
        self._turns = [threading.Lock() for _ in range(64)]

    def page(
        self, file: BinaryIO, index: int | None, read_all: Callable[[], Sequence[Page]]
    ) -> tuple[Page, int]:
        """Returns one of the pages that `read_all` gives, or the last, and their number."""
        stamp = () if isinstance(file, io.BytesIO) else file_stamp(file.fileno())
        with self._turns[hash(stamp) % len(self._turns)]:  # One thread decodes, and others wait.
            with self._lock:
                if self._disk is not None and (starts := self._on_disk.get(stamp)):
                    self._disk.seek(starts[min(index or 0, len(starts) - 1)])
                    return pickle.load(self._disk), len(starts)
                pages: Sequence[Page] = ()
                if stamp in self._held:
                    self._held.move_to_end(stamp)
                    pages = self._held[stamp][0]
            if not pages:
                pages = read_all()
                if stamp and len(pages) > 1:
                    with self._lock:
                        self._keep(stamp, pages)
        return pages[min(index or 0, len(pages) - 1)], len(pages)

    def _keep(self, stamp: _Stamp, pages: Sequence[Any]) -> None:
        size = sum(each.pixels.nbytes for each in pages if isinstance(each, DecodedFile))
        size += _OBJECT_BYTES * len(pages)
        self._decodings[stamp] += 1
        if self._decodings[stamp] >= _DECODINGS_BEFORE_DISK and self._move_to_disk(
            stamp, pages, size
        ):
            return
        self._held[stamp] = pages, size
        self._used += size
        while self._used > self._memory_bytes and len(self._held) > 1:
            self._used -= self._held.popitem(last=False)[1][1]

    def _move_to_disk(self, stamp: _Stamp, pages: Sequence[Any], size: int) -> bool:
        with contextlib.suppress(OSError):
            if shutil.disk_usage(tempfile.gettempdir()).free > size + _DISK_LEFT_FREE:
                self._disk = self._disk or tempfile.TemporaryFile(prefix="tfrobust-")  # noqa: SIM115
                starts = []
                for each in pages:
                    starts.append(self._disk.seek(0, io.SEEK_END))
                    pickle.dump(each, self._disk)
                self._disk.flush()
                self._on_disk[stamp] = starts
        return stamp in self._on_disk


STACKS = StackCache(_MEMORY_BYTES)
