"""Files to pixels. Each module here decodes one family of formats, and is imported on need."""

from __future__ import annotations

import base64
import dataclasses
import io
from typing import BinaryIO

from tfrobust.corpus.decoders.control import decode_as
from tfrobust.corpus.decoders.formats import (
    FORMAT_OF_EXTENSION,
    HEAD_SIZE,
    diagnose,
    extension_of,
    identify,
)
from tfrobust.corpus.decoders.raster import Raster
from tfrobust.corpus.files import read_file
from tfrobust.corpus.refusal import Refusal
from tfrobust.corpus.text import parse_json


def decode_file(path: str, *, max_pixels: int, page: int | None = None) -> Raster:
    """Decodes a file in full, whatever its extension says.

    Args:
        path: The file.
        max_pixels: The size past which it is refused.
        page: The page of a stack. With `None`, the first, and `Raster.pages` tells of the others.

    Raises:
        Refusal: The file cannot be used.
    """

    def decode(file: BinaryIO) -> Raster:
        source = _embedded(file) if path.lower().endswith(".json") else file
        return decode_stream(source, max_pixels, page, extension_of(path))

    return read_file(path, decode)


def _embedded(file: BinaryIO) -> BinaryIO:
    """Returns the image that a labelme file holds."""
    try:
        return io.BytesIO(base64.b64decode(parse_json(file.read())["imageData"]))
    except (KeyError, TypeError, ValueError):
        raise Refusal("not_an_image", "this JSON file holds no image") from None


def decode_stream(file: BinaryIO, max_pixels: int, page: int | None, extension: str = "") -> Raster:
    """Does what `decode_file` does, with a file that is open or in memory."""
    head = file.read(HEAD_SIZE)
    name = identify(head)
    if name is None:
        raise Refusal(*diagnose(head))
    file.seek(0)
    raster = decode_as(name, file, max_pixels, page)
    if (page or 0) >= raster.pages:
        raise Refusal("multi_page", f"the file has no page {(page or 0) + 1}", "check")
    if FORMAT_OF_EXTENSION.get(extension, name) != name:
        warning = ("wrong_extension", f"this {extension} file holds {name} data")
        return dataclasses.replace(raster, warnings=(*raster.warnings, warning))
    return raster
