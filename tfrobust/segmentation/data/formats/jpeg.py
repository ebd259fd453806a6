"""JPEG, decoded strictly: damage inside the stream is an error, not a grey patch.

libjpeg's strict mode finds most damage. The code around it covers what that mode gets wrong:

- It refuses sound pixels for a flaw in the metadata, so the header is rebuilt without metadata.
- It gives the same complaint for harmless padding and for a block of zeros in the pixels.
- It accepts some blocks of zeros, and a progressive file that ends between two scans.
"""

from __future__ import annotations

import dataclasses
import io
import itertools
import re
import struct
from typing import BinaryIO

import imagecodecs
import numpy as np
import simplejpeg

from tfrobust.segmentation.data.formats.decoded_file import (
    BadFileError,
    DecodedFile,
    check_size,
    exif_orientation,
    with_bands,
)

_MARKER = re.compile(rb"\xff+([^\x00\xff])")
_FRAME_MARKERS = set(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_METADATA_MARKERS = {*range(0xE1, 0xEE), 0xEF, 0xFE}
_JFIF, _EXIF, _MULTI_PICTURE, _LOSSLESS, _SCAN, _END = 0xE0, 0xE1, 0xE2, 0xC3, 0xDA, b"\xff\xd9"
_HUFFMAN, _SEQUENTIAL, _LUMA_AC_TABLE = 0xC4, (0xC0, 0xC1), 0x10
_PADDING = re.compile(r"(\d+) extraneous bytes before marker 0xd9")
_ZERO_BLOCK = bytes(64)


@dataclasses.dataclass
class _Header:
    """What comes before the first scan of pixels.

    Attributes:
        segments: The header's bytes, without the metadata.
        frame: The bits of a sample, the height, the width and the number of bands.
        zeros_are_noise: Whether a long run of zeros in the pixel data can only be damage.
    """

    segments: bytes = b"\xff\xd8"
    scan_start: int = 0
    frame: tuple[int, ...] = ()
    lossless: bool = False
    orientation: int = 1
    multi_picture: bool = False
    zeros_are_noise: bool = False
    has_more_scans: bool = False


def check(file: BinaryIO, max_pixels: int, page: int | None) -> DecodedFile:
    """Finds the same damage as `decode`, which reads every coefficient even for a small picture."""
    return decode(file, max_pixels, page, min_height=1, min_width=1)


def decode(file: BinaryIO, max_pixels: int, page: int | None, **size: int) -> DecodedFile:
    """Decodes the main picture. Previews, and data after the end marker, are passed over."""
    data = file.read()
    header = _read_header(data)
    precision, height, width, components = header.frame
    check_size(height, width, max_pixels)
    stream = header.segments + data[header.scan_start :]
    spare = 0
    if precision != 8 or header.lossless:
        _require_end(stream, len(header.segments))
        pixels = imagecodecs.jpeg8_decode(stream)
    else:
        colours = "GRAY" if components == 1 else "RGB"
        try:
            pixels = simplejpeg.decode_jpeg(stream, colours, strict=True, **size)
        except ValueError as error:
            pixels, spare = _retry(stream, len(header.segments), colours, str(error))
        if header.has_more_scans:
            _require_all_scans(stream, len(header.segments), components)
        if header.zeros_are_noise and _ZERO_BLOCK in stream:
            end = _require_end(stream, len(header.segments))
            if _ZERO_BLOCK in stream[len(header.segments) : end - spare]:
                raise _zero_block_error()
    padding = ("jpeg_padding", f"{spare:,} spare bytes lie before the end marker")
    return DecodedFile(
        pixels=with_bands(pixels),
        lossy=not header.lossless,
        orientation=header.orientation,
        pages=_count_views(data) if header.multi_picture and page is None else 1,
        warnings=(padding,) if spare else (),
    )


def _read_header(data: bytes) -> _Header:
    header = _Header()
    position, sequential = 2, False
    while found := _MARKER.search(data, position):
        marker, start = found[1][0], found.end()
        if marker == _SCAN:
            if not header.frame:
                raise BadFileError("corrupt", "the JPEG has no frame header")
            header.scan_start = start - 2
            header.zeros_are_noise &= sequential
            interleaved = data[start + 2 : start + 3] == bytes(header.frame[3:])
            header.has_more_scans = not (sequential and interleaved)
            return header
        position = start + max(2, int.from_bytes(data[start : start + 2], "big"))
        if position > len(data):
            break
        body = data[start + 2 : position]
        if marker in _FRAME_MARKERS:
            header.frame = struct.unpack_from(">BHHB", body)
            header.lossless, sequential = marker == _LOSSLESS, marker in _SEQUENTIAL
        elif marker == _HUFFMAN:
            header.zeros_are_noise |= _zeros_are_noise(body)
        elif marker == _EXIF and body.startswith(b"Exif\0"):
            header.orientation = exif_orientation(body)
        elif marker == _MULTI_PICTURE and body.startswith(b"MPF\0"):
            header.multi_picture = True
        if marker == _JFIF and body.startswith(b"JFIF\0") and len(body) > 5:
            header.segments += data[start - 2 : start + 7] + b"\1" + body[6:]  # Any revision.
        elif marker not in _METADATA_MARKERS:
            header.segments += data[start - 2 : position]
    raise BadFileError(
        "truncated", f"the JPEG is cut short in its header, after {len(data):,} bytes"
    )


def _zeros_are_noise(tables: bytes) -> bool:
    """Returns whether a long run of zero bits is damage under these Huffman tables.

    It is not if zeros are the code for "end of block", since a flat area is then such a run.
    """
    while len(tables) > 17:
        if tables[0] == _LUMA_AC_TABLE:
            return tables[17] != 0
        tables = tables[17 + sum(tables[1:17]) :]
    return False


def _zero_block_error() -> BadFileError:
    return BadFileError("corrupt", "the JPEG has a block of zeros inside its pixel data")


def _require_end(stream: bytes, scan_start: int) -> int:
    end = stream.find(_END, scan_start)
    if end < 0:
        raise BadFileError("truncated", "the JPEG is cut short: it has no end marker")
    return end


def _require_all_scans(stream: bytes, scan_start: int, components: int) -> None:
    """Raises `BadFileError` unless the scans give every coefficient of every band in full."""
    scans = stream[scan_start : _require_end(stream, scan_start)]
    finished: set[tuple[int, int]] = set()
    for scan in scans.split(b"\xff\xda")[1:]:
        end = 3 + 2 * scan[2]
        first, last, precision = scan[end : end + 3]
        if precision & 0x0F == 0:
            finished.update(itertools.product(scan[3:end:2], range(first, last + 1)))
    if len(finished) < 64 * components:
        raise BadFileError("truncated", "the JPEG ends before its last scan")


def _retry(stream: bytes, scan_start: int, colours: str, complaint: str) -> tuple[np.ndarray, int]:
    """Decodes again after a harmless complaint. Returns the pixels and the bytes of padding."""
    end = _require_end(stream, scan_start)
    scan = stream[scan_start:end].rstrip(b"\xff")
    if padding := _PADDING.search(complaint):
        # A block of zeros can decode as pixels, which leaves real data over at the end.
        spare = int(padding[1])
        if _ZERO_BLOCK in scan[:-spare].rstrip(b"\0") and len(set(scan[-spare:])) > 1:
            raise _zero_block_error()
        return simplejpeg.decode_jpeg(stream, colours, strict=False), spare
    if "premature end" in complaint.lower():
        if _ZERO_BLOCK in scan:
            raise _zero_block_error()
        raise BadFileError("truncated", "the JPEG's pixel data ends before the picture does")
    if "subsampling" in complaint:  # A valid layout that the strict decoder lacks.
        return imagecodecs.jpeg8_decode(stream), 0
    if "Invalid SOS parameters" in complaint:  # Some phones write zeros in these unused fields.
        fields = scan_start + int.from_bytes(stream[scan_start + 2 : scan_start + 4], "big") - 1
        mended = stream[:fields] + b"\0\x3f\0" + stream[fields + 3 :]
        return simplejpeg.decode_jpeg(mended, colours, strict=True), 0
    raise BadFileError("corrupt", f"bad JPEG data: {complaint}")


def _count_views(data: bytes) -> int:
    """Counts the pictures of a stereo or panorama file. A phone's previews are not among them."""
    from PIL import JpegImagePlugin

    picture = JpegImagePlugin.jpeg_factory(io.BytesIO(data))
    entries = picture.mpinfo[0xB002] if picture.format == "MPO" else []  # type: ignore[attr-defined]
    return 1 + sum("Multi-Frame" in entry["Attribute"]["MPType"] for entry in entries[1:])
