"""BMP, GIF, WebP and animated PNG, through Pillow."""

from __future__ import annotations

import contextlib
import dataclasses
import struct
from typing import BinaryIO

import numpy as np
from PIL import BmpImagePlugin, GifImagePlugin, Image, ImageFile, PngImagePlugin, WebPImagePlugin

from tfrobust.segmentation.data.formats.decoded_file import (
    BadFileError,
    DecodedFile,
    check_size,
    exif_orientation,
    with_bands,
)
from tfrobust.segmentation.data.formats.stacks import STACKS


def decode(file: BinaryIO, max_pixels: int, page: int | None) -> DecodedFile:
    """Decodes one frame. The plugins are called directly: our pixel limit replaces Pillow's."""
    if not page:
        return _frame(*_open(file, max_pixels))
    frame, count = STACKS.page(file, page, lambda: _frames(file, max_pixels))
    if frame is None:
        raise BadFileError("corrupt", "this frame, or one before it, is damaged")
    return dataclasses.replace(frame, pixels=frame.pixels.copy(), pages=count)


def _frames(file: BinaryIO, max_pixels: int) -> list[DecodedFile | None]:
    """Decodes them all, since each is drawn over the one before."""
    image, count, lossy = _open(file, max_pixels)
    check_size(image.height, image.width, max_pixels, bands=count)
    frames: list[DecodedFile | None] = [None] * count
    with contextlib.suppress(OSError, EOFError, SyntaxError):
        for index in range(count):
            image.seek(index)
            frames[index] = _frame(image, count, lossy)
    return frames


def _open(file: BinaryIO, max_pixels: int) -> tuple[ImageFile.ImageFile, int, bool]:
    """Returns the image, the number of its frames, and whether it is lossy."""
    data = file.read()
    file.seek(0)
    image: ImageFile.ImageFile
    frames, lossy = 1, False
    if data.startswith(b"BM"):
        image = BmpImagePlugin.BmpImageFile(file)
        check_size(image.height, image.width, max_pixels)
        stored = image.height * image.width * int.from_bytes(data[28:30], "little") // 8
        if data[14] >= 40 and data[30] == 0 and image.tile[0][2] + stored > len(data):
            raise BadFileError("truncated", f"the BMP is cut short after {len(data):,} bytes")
    elif data.startswith(b"GIF"):
        width, height = struct.unpack_from("<HH", data, 6)
        check_size(height, width, max_pixels)
        image = GifImagePlugin.GifImageFile(file)
        frames = image.n_frames
    elif data.startswith(b"RIFF"):
        if not WebPImagePlugin.SUPPORTED:
            raise ImportError("this Pillow was built without WebP", name="PIL")
        if int.from_bytes(data[4:8], "little") + 8 > len(data):
            raise BadFileError("truncated", f"the WebP is cut short after {len(data):,} bytes")
        check_size(*_webp_size(data), max_pixels)
        image = WebPImagePlugin.WebPImageFile(file)
        frames, lossy = image.n_frames, _is_lossy_webp(data)
    else:
        image = PngImagePlugin.PngImageFile(file)
        frames = image.n_frames
    check_size(image.height, image.width, max_pixels)
    return image, frames, lossy


def _frame(image: ImageFile.ImageFile, frames: int, lossy: bool) -> DecodedFile:
    image.load()
    plain: Image.Image = image.convert("L") if image.mode == "1" else image
    palette = plain.getpalette() if plain.mode == "P" else None
    return DecodedFile(
        pixels=with_bands(np.asarray(plain)),
        palette=None if palette is None else np.array(palette, np.uint8).reshape(-1, 3),
        alpha=image.mode in ("LA", "RGBA"),
        one_bit=image.mode == "1",
        lossy=lossy,
        orientation=exif_orientation(image.info.get("exif", b"")),
        pages=frames,
    )


def _webp_size(data: bytes) -> tuple[int, int]:
    """Reads the height and width from the header, since opening the file allocates them."""
    if data[12:16] == b"VP8X":
        return int.from_bytes(data[27:30], "little") + 1, int.from_bytes(data[24:27], "little") + 1
    if data[12:16] == b"VP8L":
        bits = int.from_bytes(data[21:25], "little")
        return (bits >> 14 & 0x3FFF) + 1, (bits & 0x3FFF) + 1
    width, height = struct.unpack_from("<HH", data, 26)
    return height & 0x3FFF, width & 0x3FFF


def _is_lossy_webp(data: bytes) -> bool:
    start = 12
    while start < len(data) and data[start : start + 4] not in (b"VP8 ", b"VP8L"):
        size = int.from_bytes(data[start + 4 : start + 8], "little")
        start += 24 if data[start : start + 4] == b"ANMF" else 8 + size + size % 2
    return data[start : start + 4] == b"VP8 "
