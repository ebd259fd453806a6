"""Keeps arrays on disk that do not fit in memory."""

from __future__ import annotations

import contextlib
import functools
import io
import shutil
import tempfile
import threading
from collections.abc import Callable
from typing import IO

import numpy as np

_DISK_LEFT_FREE = 2**32


class SpillFile:
    """One temporary file with no name, so a killed process leaves nothing. Thread-safe."""

    def __init__(self) -> None:
        self._file: IO[bytes] | None = None
        self._lock = threading.Lock()

    def write(self, array: np.ndarray) -> Callable[[], np.ndarray] | None:
        """Returns what maps the array from disk, or `None` if the disk is nearly full or fails."""
        with self._lock, contextlib.suppress(OSError):
            if shutil.disk_usage(tempfile.gettempdir()).free > array.nbytes + _DISK_LEFT_FREE:
                self._file = self._file or tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
                offset = self._file.seek(0, io.SEEK_END)
                for each in array:
                    np.ascontiguousarray(each).tofile(self._file)
                return functools.partial(self._mapped, array.dtype, offset, array.shape)
        return None

    def _mapped(self, dtype: np.dtype, offset: int, shape: tuple[int, ...]) -> np.ndarray:
        assert self._file is not None
        with self._lock:  # Mapping moves the file's position.
            return np.asarray(np.memmap(self._file, dtype, "r", offset, shape))
