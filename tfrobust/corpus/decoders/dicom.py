"""DICOM, through pydicom."""

from __future__ import annotations

import warnings
from typing import BinaryIO

import numpy as np
import pydicom
from pydicom.pixels import pixel_array

from tfrobust.corpus.decoders.raster import Raster, Refusal, check_size, with_bands

warnings.filterwarnings("ignore", module="pydicom")  # Its remarks on fields that are not read.


def decode(file: BinaryIO, max_pixels: int, page: int | None) -> Raster:
    """Decodes one frame. A rescale to real units, such as Hounsfield's, is applied."""
    data = pydicom.dcmread(file)
    if "Rows" not in data:
        raise Refusal("not_an_image", "the DICOM file holds no picture")
    if not data.get("PixelData"):
        raise Refusal("truncated", "the DICOM ends before its pixel data does")
    frames = int(data.get("NumberOfFrames") or 1)
    check_size(data.Rows, data.Columns, max_pixels, bands=frames * data.SamplesPerPixel)
    try:
        pixels = pixel_array(data, index=min(page or 0, frames - 1))
    except ValueError as error:
        if "less than expected" not in str(error):
            raise
        raise Refusal("truncated", "the DICOM has less pixel data than its size needs") from None
    slope, intercept = data.get("RescaleSlope") or 1, data.get("RescaleIntercept") or 0
    if (slope, intercept) != (1, 0):
        pixels = pixels * np.float32(slope) + np.float32(intercept)
    return Raster(pixels=with_bands(pixels), pages=frames)
