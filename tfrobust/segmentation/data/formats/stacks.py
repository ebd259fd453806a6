"""Caches stacks that can only be decoded whole, such as `.nii.gz`, to read them slice by slice."""

from __future__ import annotations

import collections
import dataclasses
import io
import threading
import weakref
from collections.abc import Callable, Hashable, Mapping
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from tfrobust.segmentation.data.errors import BadFileError
from tfrobust.segmentation.data.files import file_stamp
from tfrobust.segmentation.data.formats.decoded_file import DecodedFile, check_size, geometry_of
from tfrobust.segmentation.data.geometry import Turn
from tfrobust.segmentation.data.spill import SpillFile

_Stamp = Hashable

_MEMORY_BYTES = 2**29


class View(NamedTuple):
    """How a file is read.

    Attributes:
        turn: How a volume is turned, if it is.
        as_labels: Whether a volume's values are judged as labels.
        only_checks: Whether the pixels are of no interest, so that a decoder may give fewer.
    """

    turn: Turn | None = None
    as_labels: bool = False
    only_checks: bool = False


AS_STORED = View()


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
        warnings = () if index else self.whole.warnings
        return dataclasses.replace(self.whole, pixels=pixels, pages=count, warnings=warnings)

    def turned(self, turn: Turn | None) -> Stack:
        """Returns the stack with its axes swapped and mirrored. No pixel is copied."""
        if turn is None:
            return self
        whole = dataclasses.replace(self.whole, pages=len(self.whole.pixels))
        pixels, geometry = turn.of_array(whole.pixels), geometry_of(whole).turned(turn)
        return Stack(dataclasses.replace(whole, pixels=pixels, geometry=geometry), self.damage)

    def with_pixels(self, pixels: np.ndarray) -> Stack:
        """Returns the same stack with its pixels held in another array."""
        return Stack(dataclasses.replace(self.whole, pixels=pixels), self.damage)


class StackCache:
    """Keeps the latest stacks in memory, and maps the others from disk. Thread-safe.

    An audit or a prediction visits each stack once, and so writes nothing. Training comes back to
    stacks that have left the memory: those are written to a temporary file, and never unpacked
    again.
    """

    def __init__(self, memory_bytes: int) -> None:
        self._memory_bytes = memory_bytes
        self._in_memory: collections.OrderedDict[_Stamp, Stack] = collections.OrderedDict()
        self._used_bytes = 0
        self._evicted: set[_Stamp] = set()
        self._on_disk: dict[_Stamp, tuple[Stack, Callable[[], np.ndarray]]] = {}
        self._disk = SpillFile()
        self._lock = threading.Lock()
        self._unpacking = weakref.WeakValueDictionary[_Stamp, Any]()

    def get(self, stamp: _Stamp, unpack: Callable[[], Stack]) -> Stack:
        """Returns the stack that `stamp` names, and calls `unpack` if it is new or is empty."""
        with self._lock:  # Each stack has a lock of its own, since a series unpacks its files.
            unpacking = self._unpacking.setdefault(stamp, threading.Lock())
        with unpacking:  # One thread unpacks for all.
            with self._lock:
                if stamp in self._in_memory:
                    self._in_memory.move_to_end(stamp)
                    return self._in_memory[stamp]
                if stamp in self._on_disk:
                    stack, mapped = self._on_disk[stamp]
                    return stack.with_pixels(mapped())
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
        pixels = stack.whole.pixels
        if mapped := self._disk.write(pixels):
            placeholder = np.broadcast_to(pixels.dtype.type(), pixels.shape)
            self._on_disk[stamp] = stack.with_pixels(placeholder), mapped


def stamp_of(file: BinaryIO) -> tuple[int, ...]:
    """Returns the key of an open file's stack. Bytes in memory have none, and are not kept."""
    return () if isinstance(file, io.BytesIO) else file_stamp(file.fileno())


STACKS = StackCache(_MEMORY_BYTES)
