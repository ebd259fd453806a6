"""Caches stacks that can only be decoded whole, such as `.nii.gz`, to read them slice by slice."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import io
import shutil
import tempfile
import threading
from collections.abc import Callable, Mapping
from typing import IO, BinaryIO

import numpy as np

from tfrobust.segmentation.data.errors import BadFileError
from tfrobust.segmentation.data.files import file_stamp
from tfrobust.segmentation.data.formats.decoded_file import DecodedFile, check_size

_Stamp = tuple[int, ...]

_MEMORY_BYTES = 2**29
_DISK_LEFT_FREE = 2**32


@dataclasses.dataclass(frozen=True)
class Stack:
    """All the slices of one file.

    Attributes:
        whole: The file, with `pixels` of slices x height x width x bands. Readers share them, and
            they may be memory-mapped, so crop first and then copy.
        damage: The error message of each slice that could not be decoded.
    """

    whole: DecodedFile
    damage: Mapping[int, str] = dataclasses.field(default_factory=dict)

    def page(self, page: int | None, max_pixels: int) -> DecodedFile:
        """Returns a copy of one slice. For a page past the end, that is the last slice."""
        count, height, width, _ = self.whole.pixels.shape
        check_size(height, width, max_pixels, bands=count)
        index = min(page or 0, count - 1)
        if index in self.damage:
            raise BadFileError("corrupt", self.damage[index])
        pixels = np.array(self.whole.pixels[index], order="C")
        return dataclasses.replace(self.whole, pixels=pixels, pages=count)

    def with_pixels(self, pixels: np.ndarray) -> Stack:
        """Returns the same stack with its pixels held in another array."""
        return Stack(dataclasses.replace(self.whole, pixels=pixels), self.damage)


class StackCache:
    """Keeps the latest stacks in memory, and maps the others from disk. Thread-safe.

    An audit or a prediction visits each stack once, and so writes nothing. Training comes back to
    stacks that have left the memory: those are written to a temporary file, and never unpacked
    again. That one file holds them all and has no name, so even a killed process leaves nothing.
    """

    def __init__(self, memory_bytes: int) -> None:
        self._memory_bytes = memory_bytes
        self._in_memory: collections.OrderedDict[_Stamp, Stack] = collections.OrderedDict()
        self._used_bytes = 0
        self._evicted: set[_Stamp] = set()
        self._on_disk: dict[_Stamp, tuple[Stack, int]] = {}
        self._disk: IO[bytes] | None = None
        self._lock = threading.Lock()
        self._unpacking = [threading.Lock() for _ in range(64)]

    def get(self, file: BinaryIO, unpack: Callable[[], Stack]) -> Stack:
        """Returns the stack in `file`. It calls `unpack` if the file is new or has changed."""
        stamp = () if isinstance(file, io.BytesIO) else file_stamp(file.fileno())
        with self._unpacking[hash(stamp) % len(self._unpacking)]:  # One thread unpacks for all.
            with self._lock:
                if stamp in self._in_memory:
                    self._in_memory.move_to_end(stamp)
                    return self._in_memory[stamp]
                if self._disk is not None and stamp in self._on_disk:
                    stack, offset = self._on_disk[stamp]
                    dtype, shape = stack.whole.pixels.dtype, stack.whole.pixels.shape
                    return stack.with_pixels(np.memmap(self._disk, dtype, "r", offset, shape))
            stack = unpack()
            if stamp and len(stack.whole.pixels) > 1:
                with self._lock:
                    if stamp in self._evicted:
                        self._write_to_disk(stamp, stack)
                    if stamp not in self._on_disk:
                        self._keep_in_memory(stamp, stack)
            return stack

    def _keep_in_memory(self, stamp: _Stamp, stack: Stack) -> None:
        self._in_memory[stamp] = stack
        self._used_bytes += stack.whole.pixels.nbytes
        while self._used_bytes > self._memory_bytes and len(self._in_memory) > 1:
            oldest, evicted = self._in_memory.popitem(last=False)
            self._used_bytes -= evicted.whole.pixels.nbytes
            self._evicted.add(oldest)

    def _write_to_disk(self, stamp: _Stamp, stack: Stack) -> None:
        """Does nothing if the disk is nearly full, or cannot be written."""
        pixels = stack.whole.pixels
        with contextlib.suppress(OSError):
            if shutil.disk_usage(tempfile.gettempdir()).free > pixels.nbytes + _DISK_LEFT_FREE:
                self._disk = self._disk or tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
                offset = self._disk.seek(0, io.SEEK_END)
                for each in pixels:
                    np.ascontiguousarray(each).tofile(self._disk)
                placeholder = np.broadcast_to(pixels.dtype.type(), pixels.shape)
                self._on_disk[stamp] = stack.with_pixels(placeholder), offset


STACKS = StackCache(_MEMORY_BYTES)
