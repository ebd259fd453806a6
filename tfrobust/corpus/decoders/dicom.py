"""DICOM, through tensorflow-io. Its decoder accepts a file cut short, so that is checked here."""

from __future__ import annotations

import struct
import zlib
from typing import BinaryIO

import numpy as np

from tfrobust.corpus.decoders.tensorflow_io import require_tensorflow_io
from tfrobust.corpus.raster import Raster, Refusal, check_size

_SYNTAX, _FRAMES, _PIXEL_DATA = 0x00020010, 0x00280008, 0x7FE00010
_SAMPLES, _PHOTOMETRIC, _ROWS, _COLUMNS = 0x00280002, 0x00280004, 0x00280010, 0x00280011
_BITS_ALLOCATED, _BITS_STORED, _SIGNED = 0x00280100, 0x00280101, 0x00280103
_INTERCEPT, _SLOPE = 0x00281052, 0x00281053
_SEQUENCE_END, _ITEM_END = 0xFFFEE0DD, 0xFFFEE00D
_UNDEFINED = 0xFFFFFFFF
_LONG_FORMS = {b"OB", b"OD", b"OF", b"OL", b"OV", b"OW", b"SQ", b"SV", b"UC", b"UN", b"UR", b"UT"}
_IMPLICIT = b"1.2.840.10008.1.2"
_EXPLICIT, _DEFLATED, _BIG_ENDIAN = _IMPLICIT + b".1", _IMPLICIT + b".1.99", _IMPLICIT + b".2"
_LARGEST_INFLATED = 2**31


def decode(file: BinaryIO, max_pixels: int, page: int | None) -> Raster:
    """Decodes one frame. A rescale to real units, such as Hounsfield's, is applied."""
    tfio = require_tensorflow_io()
    data = bytearray(file.read())
    try:
        data = _inflated(data)
        elements, order = _elements(data)
    except struct.error:
        raise Refusal("truncated", f"the DICOM is cut short after {len(data):,} bytes") from None
    if _ROWS not in elements:
        raise Refusal("not_an_image", "the DICOM file holds no picture")
    if _PIXEL_DATA not in elements:
        raise Refusal("truncated", "the DICOM ends before its pixel data")

    def short(tag: int) -> int:
        return int(struct.unpack_from(order + "H", elements[tag])[0])

    def text(tag: int) -> bytes:
        return bytes(elements.get(tag, b"")).strip(b" \0")

    frames, samples = int(text(_FRAMES) or 1), short(_SAMPLES)
    check_size(short(_ROWS), short(_COLUMNS), max_pixels, bands=frames * samples)
    stored_samples = 2 if text(_PHOTOMETRIC).endswith(b"_422") else samples
    needed = short(_ROWS) * short(_COLUMNS) * frames * stored_samples * short(_BITS_ALLOCATED) // 8
    if 0 < len(elements[_PIXEL_DATA]) < needed:
        raise Refusal("truncated", "the DICOM has less pixel data than its size needs")
    # The decoder stretches rescaled values and shifts signed ones, so it gets the stored values.
    slope, intercept = float(text(_SLOPE) or 1), float(text(_INTERCEPT) or 0)
    for tag, neutral in ((_SLOPE, b"1"), (_INTERCEPT, b"0")):
        if text(tag):
            elements[tag][:] = neutral.ljust(len(elements[tag]))
    stack = tfio.image.decode_dicom_image(
        bytes(data), color_dim=True, on_error="strict", scale="preserve", dtype="float32"
    ).numpy()
    pixels = stack[min(page or 0, frames - 1)]
    shift = 2 ** (short(_BITS_STORED) - 1) if short(_SIGNED) else 0
    if (shift, slope, intercept) != (0, 1, 0):
        pixels = (pixels - shift) * slope + intercept
    elif short(_BITS_STORED) <= 16:
        pixels = pixels.astype(
            np.uint8 if short(_BITS_STORED) <= 8 and pixels.max() < 256 else np.uint16
        )
    return Raster(pixels=pixels, pages=frames)


def _file_header(data: bytearray) -> tuple[dict[int, memoryview], bytes, int]:
    """Returns the elements that describe the file, its transfer syntax, and where they end."""
    elements: dict[int, memoryview] = {}
    position = 132
    while struct.unpack_from("<H", data, position)[0] == 2:
        position = _read_element(data, position, "<", True, elements)
    return elements, bytes(elements.get(_SYNTAX, b"")).strip(b" \0"), position


def _inflated(data: bytearray) -> bytearray:
    elements, syntax, end = _file_header(data)
    if syntax != _DEFLATED:
        return data
    elements[_SYNTAX][:] = _EXPLICIT.ljust(len(elements[_SYNTAX]), b"\0")
    inflater = zlib.decompressobj(-zlib.MAX_WBITS)
    return data[:end] + inflater.decompress(data[end:], _LARGEST_INFLATED)


def _elements(data: bytearray) -> tuple[dict[int, memoryview], str]:
    """Returns the top-level values and their byte order. Raises `struct.error` past the end."""
    elements, syntax, position = _file_header(data)
    order = ">" if syntax == _BIG_ENDIAN else "<"
    while position < len(data) and _PIXEL_DATA not in elements:
        position = _read_element(data, position, order, syntax != _IMPLICIT, elements)
    return elements, order


def _read_element(
    data: bytearray, position: int, order: str, explicit: bool, elements: dict[int, memoryview]
) -> int:
    """Adds one element to `elements`, and returns where the next begins."""
    group, number, length = struct.unpack_from(order + "HHI", data, position)
    form, start = bytes(data[position + 4 : position + 6]), position + 8
    if explicit and group != 0xFFFE:
        if form in _LONG_FORMS:
            (length,), start = struct.unpack_from(order + "I", data, start), start + 4
        else:
            (length,) = struct.unpack_from(order + "H", data, position + 6)
    if length == _UNDEFINED:
        inner: dict[int, memoryview] = {}
        while _SEQUENCE_END not in inner and _ITEM_END not in inner:
            start = _read_element(data, start, order, explicit and form != b"UN", inner)
        length = 0
    if start + length > len(data):
        raise struct.error
    elements[group << 16 | number] = memoryview(data)[start : start + length]
    return int(start + length)
