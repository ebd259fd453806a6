"""Decodes files to pixels. Each family of formats has a module, which is imported when needed."""

from __future__ import annotations

import base64
import dataclasses
import io
import os
from typing import BinaryIO

from tfrobust.segmentation.data.errors import BadFileError
from tfrobust.segmentation.data.files import file_stamp, parse_json, read_file
from tfrobust.segmentation.data.formats.decoded_file import DecodedFile
from tfrobust.segmentation.data.formats.decoder_check import decode_as, page_of
from tfrobust.segmentation.data.formats.registry import (
    FORMAT_OF_EXTENSION,
    HEAD_SIZE,
    diagnose,
    extension_of,
    identify,
)
from tfrobust.segmentation.data.formats.stacks import AS_STORED, View


def decode_file(
    path: str, *, max_pixels: int, page: int | None = None, view: View = AS_STORED
) -> DecodedFile:
    """Decodes a file in full, whatever its extension says.

    Args:
        path: The file, or a folder of DICOM slices.
        max_pixels: The most pixels that the image may have.
        page: The page of a stack. `None` gives the first, and sets `DecodedFile.pages`.
        view: How a volume is read.

    Raises:
        BadFileError: The file cannot be used.
    """
    if os.path.isdir(path) and extension_of(path) not in FORMAT_OF_EXTENSION:
        from tfrobust.segmentation.data.formats.dicom_series import unpack

        return page_of(file_stamp(path), lambda: unpack(path, max_pixels), max_pixels, page, view)

    def decode(file: BinaryIO) -> DecodedFile:
        source = _embedded(file) if path.lower().endswith(".json") else file
        return decode_stream(source, max_pixels, page, extension_of(path), view)

    return read_file(path, decode)


def _embedded(file: BinaryIO) -> BinaryIO:
    """Returns the image that a labelme file holds."""
    try:
        return io.BytesIO(base64.b64decode(parse_json(file.read())["imageData"]))
    except (KeyError, TypeError, ValueError):
        raise BadFileError("not_an_image", "this JSON file holds no image") from None


def decode_stream(
    file: BinaryIO, max_pixels: int, page: int | None, extension: str = "", view: View = AS_STORED
) -> DecodedFile:
    """Like `decode_file`, for a file that is already open or in memory."""
    head = file.read(HEAD_SIZE)
    name = identify(head)
    if name is None:
        raise BadFileError(*diagnose(head))
    file.seek(0)
    decoded = decode_as(name, file, max_pixels, page, view)
    if (page or 0) >= decoded.pages:
        raise BadFileError("multi_page", f"the file has no page {(page or 0) + 1}", "check")
    if FORMAT_OF_EXTENSION.get(extension, name) != name:
        warning = ("wrong_extension", f"this {extension} file holds {name} data")
        return dataclasses.replace(decoded, warnings=(*decoded.warnings, warning))
    return decoded
