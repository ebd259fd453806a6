"""PNG, at full depth, with every checksum verified."""

from __future__ import annotations

import logging
import struct
import zlib
from collections.abc import Iterator
from typing import BinaryIO

import imagecodecs
import numpy as np

from tfrobust.segmentation.data.formats.decoded_file import (
    BadFileError,
    DecodedFile,
    check_size,
    exif_orientation,
    with_bands,
)

_PALETTE_TYPE = 3
_ALPHA_TYPES = (4, 6)
_END = b"\0\0\0\0IEND\xaeB`\x82"

# libpng warns of every interlaced file, though it decodes them correctly.
logging.getLogger("imagecodecs").addFilter(lambda line: "Interlace" not in line.getMessage())


def decode(file: BinaryIO, max_pixels: int, page: int | None) -> DecodedFile:
    """Decodes only the pixel chunks, so that gamma and transparency chunks change no value."""
    data = file.read()
    pixel_chunks = []
    others: dict[bytes, bytes] = {}
    for name, chunk in _chunks(data):
        if name == b"IDAT":
            pixel_chunks.append(chunk)
        elif name in (b"IHDR", b"PLTE", b"eXIf", b"acTL"):
            others.setdefault(name, bytes(chunk[8:-4]))
        if name == b"IHDR":
            width, height, depth, colour_type = struct.unpack_from(">IIBB", others[name])
            check_size(height, width, max_pixels)
    if b"IHDR" not in others or not pixel_chunks:
        raise BadFileError("corrupt", "the PNG has no header or no pixel data")
    frames = int.from_bytes(others.get(b"acTL", b"\1")[:4], "big")
    if frames > 1 and page is not None:
        from tfrobust.segmentation.data.formats import pillow

        file.seek(0)
        return pillow.decode(file, max_pixels, page)

    indexed = colour_type == _PALETTE_TYPE
    header = b"IHDR" + others[b"IHDR"]
    if indexed:  # Declared as grey, the indices come back instead of their colours.
        header = header[:13] + b"\0" + header[14:]
    checksum = struct.pack(">I", zlib.crc32(header))
    pixels = imagecodecs.png_decode(b"".join([data[:12], header, checksum, *pixel_chunks, _END]))
    palette = None
    if indexed:
        if b"PLTE" not in others or depth > 8:
            raise BadFileError("corrupt", "the PNG lacks the palette that its header promises")
        palette = np.frombuffer(others[b"PLTE"], np.uint8).reshape(-1, 3)
        if depth < 8:
            pixels //= 255 // (2**depth - 1)
    return DecodedFile(
        pixels=with_bands(pixels),
        palette=palette,
        alpha=colour_type in _ALPHA_TYPES,
        one_bit=depth == 1 and not indexed,
        orientation=exif_orientation(others.get(b"eXIf", b"")),
        pages=max(frames, 1),
    )


def _chunks(data: bytes) -> Iterator[tuple[bytes, memoryview]]:
    """Yields the name and the bytes of each chunk, after checking its length and checksum."""
    view = memoryview(data)
    start, name = 8, b""
    while name != b"IEND":
        end = start + 12 + int.from_bytes(view[start : start + 4], "big")
        if end > len(data):
            if data.endswith(_END):
                raise BadFileError("corrupt", f"the PNG chunk at byte {start:,} has a bad length")
            raise BadFileError("truncated", f"the PNG is cut short after {len(data):,} bytes")
        name = data[start + 4 : start + 8]
        if zlib.crc32(view[start + 4 : end - 4]) != int.from_bytes(view[end - 4 : end], "big"):
            raise BadFileError("corrupt", f"the PNG chunk at byte {start:,} fails its checksum")
        yield name, view[start:end]
        start = end
