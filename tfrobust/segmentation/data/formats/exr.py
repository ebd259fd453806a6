"""OpenEXR, through tensorflow-io.

tensorflow-io crashes the process on a file that is cut short, even when asked only for its header.
So the header and the table of chunks are checked here first.
"""

from __future__ import annotations

import functools
import importlib
import struct
from typing import Any, BinaryIO

import numpy as np

from tfrobust.segmentation.data.errors import BadFileError
from tfrobust.segmentation.data.formats.decoded_file import DecodedFile, check_size

_INSTALL = 'pip install "tensorflow==2.17.*" tensorflow-io==0.37.1 "keras<3.16" "onnx<1.19"'
_TILED, _DEEP, _MULTI_PART = 0x200, 0x800, 0x1000
_SAMPLE_TYPES = ("uint32", "float16", "float32")
_LINES_IN_A_CHUNK = (1, 1, 1, 16, 32, 16, 32, 32, 32, 256)


def decode(file: BinaryIO, max_pixels: int, page: int | None) -> DecodedFile:
    """Decodes every channel: R, G and B first, then the others by name. A is opacity."""
    if (tfio := _tensorflow_io()) is None:
        raise BadFileError("missing_decoder", f"OpenEXR files need tensorflow-io: {_INSTALL}")
    data = file.read()
    try:
        (flags,) = struct.unpack_from("<I", data, 4)
        if flags & (_DEEP | _MULTI_PART):
            raise BadFileError(
                "multi_page", "the OpenEXR file is deep, or has several parts", "check"
            )
        attributes, table = _header(data)
        channels = _channels(attributes[b"channels"])
        left, top, right, bottom = struct.unpack("<4i", attributes[b"dataWindow"])
        height, width = bottom - top + 1, right - left + 1
        check_size(height, width, max_pixels, bands=len(channels))
        if flags & _TILED:
            tile_width, tile_height = struct.unpack_from("<II", attributes[b"tiles"])
            chunks, size_at = -(-width // tile_width) * -(-height // tile_height), 16
        else:
            chunks, size_at = -(-height // _LINES_IN_A_CHUNK[attributes[b"compression"][0]]), 4
        for offset in struct.unpack_from(f"<{chunks}Q", data, table):
            (size,) = struct.unpack_from("<I", data, offset + size_at)
            if not offset or offset + size_at + 4 + size > len(data):
                raise struct.error
    except struct.error:
        raise BadFileError(
            "truncated", f"the OpenEXR is cut short after {len(data):,} bytes"
        ) from None
    rank = {"R": 0, "G": 1, "B": 2, "A": 4}
    names = sorted(channels, key=lambda name: (rank.get(name, 3), name))
    planes = [
        tfio.experimental.image.decode_exr(data, 0, name, channels[name]).numpy() for name in names
    ]
    return DecodedFile(pixels=np.stack(planes, axis=-1), alpha=len(names) > 1 and names[-1] == "A")


@functools.cache
def _tensorflow_io() -> Any:
    try:
        module = importlib.import_module("tensorflow_io")
        # Its library loads on first use, and fails then beside a TensorFlow that it does not fit.
        return module if module.python.ops.core_ops.io_decode_exr else None
    except (ImportError, NotImplementedError):
        return None


def _header(data: bytes) -> tuple[dict[bytes, bytes], int]:
    """Returns the attributes, and where the table of chunks begins."""
    attributes, position = {}, 8
    while struct.unpack_from("B", data, position)[0]:
        name, kind, _ = (data[position : position + 512] + b"\0\0").split(b"\0", 2)
        position += len(name) + len(kind) + 6
        (size,) = struct.unpack_from("<I", data, position - 4)
        attributes[name] = data[position : position + size]
        position += size
    return attributes, position + 1


def _channels(listing: bytes) -> dict[str, str]:
    """Returns the dtype of each channel, by its name."""
    channels = {}
    while listing[0]:
        name, _, listing = listing.partition(b"\0")
        sample_type, _, *sampling = struct.unpack_from("<4i", listing)
        if sampling != [1, 1]:
            raise BadFileError("not_an_image", "OpenEXR channels that are subsampled are not read")
        channels[name.decode()], listing = _SAMPLE_TYPES[sample_type], listing[16:]
    return channels
