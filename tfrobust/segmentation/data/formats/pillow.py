"""BMP, GIF, WebP and animated PNG, through Pillow."""

from __future__ import annotations

import contextlib
import dataclasses
from typing import Any, BinaryIO

import numpy as np
from PIL import BmpImagePlugin, GifImagePlugin, Image, PngImagePlugin, WebPImagePlugin

from tfrobust.segmentation.data.formats.decoded_file import (
    BadFileError,
    DecodedFile,
    check_size,
    exif_orientation,
    with_bands,
)
from tfrobust.segmentation.data.formats.stacks import STACKS, Stack, stamp_of

_PLUGINS: dict[bytes, Any] = {
    b"BM": BmpImagePlugin.BmpImageFile,
    b"GI": GifImagePlugin.GifImageFile,
    b"RI": WebPImagePlugin.WebPImageFile,
    b"\x89P": PngImagePlugin.PngImageFile,
}


def decode(file: BinaryIO, max_pixels: int, page: int | None) -> DecodedFile:
    """Decodes one frame."""
    if page:
        return STACKS.get(stamp_of(file), lambda: _unpack(file, max_pixels)).page(page, max_pixels)
    image, lossy = _open(file, max_pixels)
    return _decoded(image, getattr(image, "n_frames", 1), lossy)


def _unpack(file: BinaryIO, max_pixels: int) -> Stack:
    """Decodes all frames, since each is drawn over the one before."""
    image, lossy = _open(file, max_pixels)
    count = getattr(image, "n_frames", 1)
    check_size(image.height, image.width, max_pixels, bands=count)
    frames = [image.copy()]
    with contextlib.suppress(OSError, EOFError, SyntaxError):
        for index in range(1, count):
            image.seek(index)
            frames.append(image.copy())
    # A GIF starts with a palette, and Pillow turns to RGB on a later frame.
    pages = [_decoded(each.convert(frames[-1].mode), count, lossy) for each in frames]
    pixels = np.zeros((count, *pages[0].pixels.shape), pages[0].pixels.dtype)
    np.stack([each.pixels for each in pages], out=pixels[: len(pages)])
    damage = dict.fromkeys(range(len(pages), count), "this frame, or one before it, is damaged")
    return Stack(dataclasses.replace(pages[-1], pixels=pixels), damage)


def _open(file: BinaryIO, max_pixels: int) -> tuple[Image.Image, bool]:
    """Returns the image, still undecoded, and whether it is lossy.

    `Image.open` is not used, because it would apply Pillow's pixel limit in place of ours.
    """
    data = file.read()
    file.seek(0)
    is_webp = data.startswith(b"RIFF")
    if is_webp and not WebPImagePlugin.SUPPORTED:
        raise ImportError("this Pillow was built without WebP", name="PIL")
    if is_webp and int.from_bytes(data[4:8], "little") + 8 > len(data):  # Pillow gives no cause.
        raise BadFileError("truncated", f"the WebP is cut short after {len(data):,} bytes")
    try:
        image = _PLUGINS[data[:2]](file)
    except Image.DecompressionBombError as error:
        raise BadFileError("too_large", str(error)) from None
    check_size(image.height, image.width, max_pixels)
    # Pillow would pass a cut BMP in any script that sets `LOAD_TRUNCATED_IMAGES`.
    if image.format == "BMP" and image.tile[0][0] == "raw":
        _, _, offset, (_, row_bytes, _) = image.tile[0]
        if offset + image.height * row_bytes - 3 > len(data):  # The last row may lack padding.
            raise BadFileError("truncated", f"the BMP is cut short after {len(data):,} bytes")
    return image, is_webp and _is_lossy_webp(data)


def _decoded(image: Image.Image, frames: int, lossy: bool) -> DecodedFile:
    image.load()
    plain = image.convert("L") if image.mode == "1" else image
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


def _is_lossy_webp(data: bytes) -> bool:
    """Looks for the first chunk of pixels, since Pillow does not say which kind it is."""
    start = 12
    while start < len(data) and data[start : start + 4] not in (b"VP8 ", b"VP8L"):
        size = int.from_bytes(data[start + 4 : start + 8], "little")
        start += 24 if data[start : start + 4] == b"ANMF" else 8 + size + size % 2
    return data[start : start + 4] == b"VP8 "
