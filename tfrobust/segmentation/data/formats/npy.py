"""NumPy arrays. Pickled content is never loaded."""

from __future__ import annotations

import math
import os
from typing import BinaryIO

import numpy as np
from numpy.lib import format as npy_format

from tfrobust.segmentation.data.errors import BadFileError
from tfrobust.segmentation.data.formats.decoded_file import DecodedFile, check_size, with_bands

_MOST_LEADING_BANDS = 16


def decode(file: BinaryIO, max_pixels: int, page: int | None) -> DecodedFile:
    """Decodes HW, HWC or CHW (height, width, channels), or a stack of HW or HWC.

    A short first axis holds bands, unless a page is asked for.
    """
    if npy_format.read_magic(file) == (1, 0):
        shape, column_major, dtype = npy_format.read_array_header_1_0(file)
    else:
        shape, column_major, dtype = npy_format.read_array_header_2_0(file)
    if dtype.kind not in "biuf":
        raise BadFileError("not_an_image", f"the array holds {dtype} values, not plain numbers")
    if not 2 <= len(shape) <= 4:
        raise BadFileError("not_an_image", f"the array has the shape {shape}")
    leading = len(shape) == 4 or (len(shape) == 3 and _ends_in_width(shape, page is not None))
    height, width, *bands = shape[1:] if leading else shape
    check_size(height, width, max_pixels, bands=math.prod(bands))
    start = file.tell()
    size = file.seek(0, os.SEEK_END)
    if start + math.prod(shape) * dtype.itemsize > size:
        raise BadFileError("truncated", f"the array is cut short after {size:,} bytes")
    array: np.ndarray = np.memmap(file, dtype, "r", start, shape, "F" if column_major else "C")
    pages = 1
    if leading and page is None and len(shape) == 3 and shape[0] <= _MOST_LEADING_BANDS:
        array = np.moveaxis(array, 0, -1)
    elif leading:
        array, pages = array[min(page or 0, shape[0] - 1)], shape[0]
    pixels = with_bands(np.array(array, dtype.newbyteorder("="), order="C"))
    if dtype.kind == "b":
        return DecodedFile(pixels=(pixels != 0) * np.uint8(255), one_bit=True, pages=pages)
    return DecodedFile(pixels=pixels, pages=pages)


def _ends_in_width(shape: tuple[int, ...], is_stack: bool) -> bool:
    """Returns whether three axes are CHW or a stack, and not HWC.

    Two equal axes are taken for the height and the width. Otherwise the shorter end is the bands.
    """
    first, middle, last = shape
    if last <= 4 or (first == middle and not is_stack):
        return False
    return first <= last or (last > _MOST_LEADING_BANDS and (is_stack or middle == last))
