"""DICOM, through pydicom."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Callable
from typing import BinaryIO

import imagecodecs
import numpy as np
import pydicom
from pydicom import uid
from pydicom.encaps import get_frame
from pydicom.pixels import apply_color_lut, get_decoder, pixel_array
from pydicom.pixels.utils import get_expected_length

from tfrobust.segmentation.data.errors import BadFileError
from tfrobust.segmentation.data.formats.decoded_file import DecodedFile, check_size, with_bands
from tfrobust.segmentation.data.formats.stacks import STACKS

warnings.filterwarnings("ignore", module="pydicom")  # Its remarks on fields that are not read.


def decode(file: BinaryIO, max_pixels: int, page: int | None) -> DecodedFile:
    """Decodes one frame. A rescale to real units, such as Hounsfield's, is applied."""
    frame, count = STACKS.page(file, page, lambda: _frames(file, max_pixels))
    if isinstance(frame, BadFileError):
        raise BadFileError(frame.code, frame.message)
    check_size(frame.pixels.shape[0], frame.pixels.shape[1], max_pixels, bands=count)
    return dataclasses.replace(frame, pixels=frame.pixels.copy(), pages=count)


def _frames(file: BinaryIO, max_pixels: int) -> list[DecodedFile | BadFileError]:
    data = pydicom.dcmread(file)
    if "Rows" not in data:
        raise BadFileError("not_an_image", "the DICOM file holds no picture")
    if not data.get("PixelData"):
        raise BadFileError("truncated", "the DICOM ends before its pixel data does")
    frames = int(data.get("NumberOfFrames") or 1)
    check_size(data.Rows, data.Columns, max_pixels, bands=frames * data.SamplesPerPixel)
    if not data.file_meta.TransferSyntaxUID.is_compressed:
        needed = get_expected_length(data)
        if len(data.PixelData) < needed:
            raise BadFileError("truncated", "the DICOM has less pixel data than its size needs")
    return [_frame(data, index) for index in range(frames)]


def _frame(data: pydicom.Dataset, index: int) -> DecodedFile | BadFileError:
    try:
        pixels = _pixels(data, index)
    except (RuntimeError, ValueError) as error:  # A damaged frame does not cost the others.
        return BadFileError("corrupt", f"bad DICOM data: {error}")
    if pixels.dtype.kind == "u" and data.BitsStored <= 16:
        pixels = pixels.astype(np.uint8 if data.BitsStored <= 8 else np.uint16)
    if data.PhotometricInterpretation == "MONOCHROME1":  # Its lowest value is white.
        is_signed = pixels.dtype.kind != "u"
        pixels = -pixels.astype(np.float32) if is_signed else 2**data.BitsStored - 1 - pixels
    slope, intercept = data.get("RescaleSlope") or 1, data.get("RescaleIntercept") or 0
    if (slope, intercept) != (1, 0):
        pixels = pixels * np.float32(slope) + np.float32(intercept)
    if data.PhotometricInterpretation == "PALETTE COLOR":
        pixels = apply_color_lut(pixels, data)
    return DecodedFile(pixels=with_bands(pixels))


def _pixels(data: pydicom.Dataset, index: int) -> np.ndarray:
    """Decodes a frame. pydicom has no decoder of its own for lossless JPEG and JPEG-LS."""
    syntax = data.file_meta.TransferSyntaxUID
    codec: Callable[[bytes], np.ndarray]
    if syntax in (uid.JPEGLossless, uid.JPEGLosslessSV1, uid.JPEGExtended12Bit):
        codec = imagecodecs.jpeg_decode
    elif syntax in uid.JPEGLSTransferSyntaxes:
        codec = imagecodecs.jpegls_decode
    else:
        _require_decoder(syntax)
        return pixel_array(data, index=index)
    frames = int(data.get("NumberOfFrames") or 1)
    pixels = codec(get_frame(data.PixelData, index, number_of_frames=frames))
    if not data.PixelRepresentation:
        return pixels
    spare = 8 * pixels.itemsize - data.BitsStored
    return (pixels << spare).view(f"i{pixels.itemsize}") >> spare


def _require_decoder(syntax: uid.UID) -> None:
    try:
        decoder = get_decoder(syntax)
    except NotImplementedError:
        raise BadFileError("missing_decoder", f"pydicom has no decoder for {syntax.name}") from None
    if not decoder.is_available:
        plugins = "; or ".join(decoder.missing_dependencies)
        raise BadFileError("missing_decoder", f"{syntax.name} needs a plugin of pydicom: {plugins}")
