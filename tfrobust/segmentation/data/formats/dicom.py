"""DICOM, through pydicom."""

from __future__ import annotations

import contextlib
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
from tfrobust.segmentation.data.formats.stacks import Stack
from tfrobust.segmentation.data.geometry import Geometry, affine_of_spacing

warnings.filterwarnings("ignore", module="pydicom")  # It warns of fields that we do not use.


def unpack(file: BinaryIO, max_pixels: int) -> Stack:
    """Decodes every frame. A rescale to real units, such as Hounsfield's, is applied."""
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
    pixels, damage = None, {}
    for index in range(frames):
        try:
            stored = _pixels(data, index)
        except (RuntimeError, ValueError) as error:  # A damaged frame does not cost the others.
            damage[index] = f"bad DICOM data: {error}"
            continue
        frame = _in_real_units(data, stored, index)
        if pixels is None:
            pixels = np.zeros((frames, *frame.shape), frame.dtype)
        pixels = pixels.astype(np.result_type(pixels, frame), copy=False)
        pixels[index] = frame
    if pixels is None:
        raise BadFileError("corrupt", damage[0])
    geometry = _geometry(data, pixels.shape[:3] if frames > 1 else pixels.shape[1:3])
    return Stack(DecodedFile(pixels=pixels, geometry=geometry), damage)


def _geometry(data: pydicom.Dataset, shape: tuple[int, ...]) -> Geometry:
    """Returns the size of a voxel if the file gives it, but not its place in the scanner."""
    with contextlib.suppress(Exception):  # pydicom parses a field on first use, and may fail.
        measures = _of_frame(data, 0, "PixelMeasuresSequence")
        depth = measures.get("SpacingBetweenSlices") or measures.get("SliceThickness") or 1
        down, across = measures.PixelSpacing
        steps = [abs(float(step)) for step in (depth, down, across)]
        return Geometry(shape, affine_of_spacing(*steps[-len(shape) :]), unit="mm")
    return Geometry(shape)


def _of_frame(data: pydicom.Dataset, index: int, group: str) -> pydicom.Dataset:
    """Returns a group of an enhanced file: the frame's own, or the shared one. Else the file."""
    own = list(data.get("PerFrameFunctionalGroupsSequence") or ())[index : index + 1]
    holders = (*own, *(data.get("SharedFunctionalGroupsSequence") or ()))
    return next((each.get(group)[0] for each in holders if each.get(group)), data)


def _in_real_units(data: pydicom.Dataset, pixels: np.ndarray, index: int) -> np.ndarray:
    """Applies the file's inversion, rescale and palette to the stored values of a frame."""
    if pixels.dtype.kind == "u" and data.BitsStored <= 16:
        pixels = pixels.astype(np.uint8 if data.BitsStored <= 8 else np.uint16)
    if data.PhotometricInterpretation == "MONOCHROME1":  # Its lowest value is white.
        is_signed = pixels.dtype.kind != "u"
        pixels = -pixels.astype(np.float32) if is_signed else 2**data.BitsStored - 1 - pixels
    rescale = _of_frame(data, index, "PixelValueTransformationSequence")
    slope, intercept = rescale.get("RescaleSlope") or 1, rescale.get("RescaleIntercept") or 0
    if (slope, intercept) != (1, 0):
        pixels = pixels * np.float32(slope) + np.float32(intercept)
    if data.PhotometricInterpretation == "PALETTE COLOR":
        pixels = apply_color_lut(pixels, data)
    return with_bands(pixels)


def _pixels(data: pydicom.Dataset, index: int) -> np.ndarray:
    """Decodes a frame. pydicom has no decoder of its own for lossless JPEG, JPEG-LS and HTJ2K."""
    syntax = data.file_meta.TransferSyntaxUID
    codec: Callable[[bytes], np.ndarray]
    if syntax in (uid.JPEGLossless, uid.JPEGLosslessSV1, uid.JPEGExtended12Bit):
        codec = imagecodecs.jpeg_decode
    elif syntax in uid.JPEGLSTransferSyntaxes:
        codec = imagecodecs.jpegls_decode
    elif syntax in (uid.HTJ2KLossless, uid.HTJ2KLosslessRPCL, uid.HTJ2K):
        codec = imagecodecs.jpeg2k_decode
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
