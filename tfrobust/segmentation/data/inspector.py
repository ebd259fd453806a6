"""Tells the core what our decoders make of a file that has failed in a user's own pipeline."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Sequence

import numpy as np

from tfrobust.segmentation.data.errors import BadFileError
from tfrobust.segmentation.data.files import file_stamp, read_bytes
from tfrobust.segmentation.data.formats import decode_file
from tfrobust.segmentation.data.formats.registry import (
    FORMAT_OF_EXTENSION,
    HEAD_SIZE,
    extension_of,
    identify,
)
from tfrobust.segmentation.data.options import DEFAULT_DECODE_TIMEOUT
from tfrobust.segmentation.data.survey.workers import Crash, map_isolated

# The decoders of any other format get a process of their own, where a crash costs nothing.
_HARDENED = (None, "PNG", "JPEG", "GIF", "BMP", "NumPy")
_MOST_PIXELS = 100_000_000


def problem_of(path: str) -> str | None:
    """Returns why an image file does not decode, or that it is of another format than its name."""
    return _look(path, file_stamp(path))[0]


def labels_among(paths: Sequence[str]) -> str | None:
    """Returns the file with the fewest distinct values, which is the mask."""
    counts = {path: _look(path, file_stamp(path))[1] for path in paths}
    known = sorted((count, path) for path, count in counts.items() if count)
    return known[0][1] if len(known) > 1 and known[0][0] < known[1][0] else None


@functools.lru_cache(maxsize=4096)
def _look(path: str, _stamp: object) -> tuple[str | None, int]:
    if extension_of(path) in FORMAT_OF_EXTENSION and os.path.isfile(path):
        with contextlib.suppress(BadFileError):
            if identify(read_bytes(path, HEAD_SIZE)) in _HARDENED:
                return _decode(path)
            ((_, found),) = map_isolated(_decode, [path], timeout=DEFAULT_DECODE_TIMEOUT)
            return (None, 0) if isinstance(found, Crash) else found
    return None, 0


def _decode(path: str) -> tuple[str | None, int]:
    """Returns a file's problem, and about how many distinct values it has."""
    try:
        decoded = decode_file(path, max_pixels=_MOST_PIXELS)
    except BadFileError as bad_file:
        is_of_content = bad_file.code not in ("unreadable", "missing_decoder", "out_of_memory")
        return bad_file.message if is_of_content else None, 0
    some = decoded.pixels.ravel()[:: 1 + decoded.pixels.size // 2**18]
    return dict(decoded.warnings).get("wrong_extension"), len(np.unique(some))
