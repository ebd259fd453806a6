"""Detects truncated files that TensorFlow's readers would take to end normally."""

from __future__ import annotations

import zlib
from collections.abc import Iterator

import numpy as np
import tensorflow as tf

from tfrobust.core.liveness import watch

# A TFRecord is 8 bytes of length and 4 of their checksum, the data, and 4 of its checksum.
FRAME = 16
_EMPTY_RECORD = bytes.fromhex("0000000000000000 29039807 d8ea82a2")
_CHUNK = 2**20
_FIRST_TAIL = 2**12
_NEWLINE, _QUOTE = b'\n"'


def ends_with_a_record(path: str) -> bool:
    """Returns whether an uncompressed TFRecord file is empty, or ends with a whole record."""
    with tf.io.gfile.GFile(path, "rb") as file:
        size = file.size()
        end, step = size - FRAME + 1, _FIRST_TAIL
        while end > 0:
            file.seek(start := max(end - step, 0))
            tail = file.read(end - start + 7)
            lengths = np.ndarray(len(tail) - 7, "<i8", tail, strides=1)  # One at each byte.
            # The zeros at the end of a record's data would pass for the length of an empty one.
            for place in np.flatnonzero(lengths == size - FRAME - np.arange(start, end)).tolist():
                file.seek(start + place)
                if lengths[place] or file.read() == _EMPTY_RECORD:
                    return True
            end, step = start, min(4 * step, _CHUNK)
    return size == 0


def stream_is_cut(path: str) -> bool:
    """Returns whether a gzip or zlib file is truncated. This decompresses the whole file."""
    try:
        for _ in _unpacked(path):
            pass
    except EOFError:
        return True
    except zlib.error:  # TensorFlow's reader reports this one.
        pass
    return False


def bytes_and_lines(path: str, *, has_quotes: bool) -> tuple[int, int]:
    """Returns how many bytes, and how many whole lines, a truncated compressed file yields.

    With `has_quotes`, a line break inside quotes does not end a line.
    """
    size = lines = quotes = 0
    try:
        for chunk in _unpacked(path):
            values = np.frombuffer(chunk, np.uint8)
            so_far = quotes + np.cumsum((values == _QUOTE) & has_quotes)
            lines += int(np.count_nonzero((values == _NEWLINE) & (so_far % 2 == 0)))
            size, quotes = size + len(chunk), int(so_far[-1])
    except EOFError:
        pass
    return size, lines


def _unpacked(path: str) -> Iterator[bytes]:
    """Yields the contents of each stream in a file. Raises `EOFError` if the last has no end."""
    unpacker = None
    with tf.io.gfile.GFile(path, "rb") as file:
        while packed := file.read(_CHUNK):
            watch.beat()
            while packed:
                if unpacker is None or unpacker.eof:
                    unpacker = zlib.decompressobj(zlib.MAX_WBITS | 32)
                    if not (packed := packed.lstrip(b"\0")):  # Padding, as on a tape.
                        unpacker = None
                        break
                yield from filter(None, [unpacker.decompress(packed, _CHUNK)])
                packed = unpacker.unused_data if unpacker.eof else unpacker.unconsumed_tail
    if unpacker is not None and not unpacker.eof:
        yield from filter(None, [unpacker.flush()])
        raise EOFError
