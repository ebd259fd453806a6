"""NIfTI volumes, through nibabel. A page is a slice along the third axis of the array."""

from __future__ import annotations

import dataclasses
import gzip
import logging
import math
import os
from typing import Any, BinaryIO

import nibabel
import numpy as np
from numpy.lib.recfunctions import structured_to_unstructured

from tfrobust.segmentation.data.errors import BadFileError
from tfrobust.segmentation.data.formats.decoded_file import DecodedFile, check_size
from tfrobust.segmentation.data.formats.registry import GZIP
from tfrobust.segmentation.data.formats.stacks import STACKS

_BEST_COMPRESSION = 1032

logging.getLogger("nibabel.global").setLevel(logging.CRITICAL)  # Its remarks on mended headers.


def decode(file: BinaryIO, max_pixels: int, page: int | None) -> DecodedFile:
    """Decodes one slice, in the units that the header gives. A fourth axis holds the bands."""
    decoded, count = STACKS.page(file, page, lambda: _slices(file, max_pixels))
    check_size(decoded.pixels.shape[0], decoded.pixels.shape[1], max_pixels, bands=count)
    return dataclasses.replace(decoded, pixels=decoded.pixels.copy(), pages=count)


def volume_like(file: BinaryIO, labels: np.ndarray) -> bytes:
    """Returns a volume of `labels` with the spacing, the origin and the axes of that in `file`."""
    source = _open(file)
    header = source.header.copy()
    header.set_data_dtype(labels.dtype)
    header.set_intent("none")
    header["cal_min"] = header["cal_max"] = 0
    header.extensions.clear()
    return bytes(type(source)(labels.reshape(source.shape[:3]), None, header).to_bytes())


def _open(file: BinaryIO) -> Any:
    """Returns nibabel's image, whose voxels are still unread."""
    is_compressed = file.read(2) == GZIP
    file.seek(0)
    stream: Any = gzip.GzipFile(fileobj=file, mode="rb") if is_compressed else file
    kind = nibabel.Nifti2Image if stream.read(8)[4:7] == b"n+2" else nibabel.Nifti1Image
    stream.seek(0)
    return kind.from_stream(stream)


def _slices(file: BinaryIO, max_pixels: int) -> list[DecodedFile]:
    size = file.seek(0, os.SEEK_END)
    file.seek(0)
    volume = _open(file)
    shape: list[int] = [*volume.shape, 1, 1]
    height, width, depth, *bands = shape
    check_size(height, width, max_pixels, bands=depth * math.prod(bands))
    stream, dtype = volume.dataobj.file_like, volume.get_data_dtype()
    needed = volume.dataobj.offset + math.prod(volume.shape) * dtype.itemsize
    if needed > size * (1 if stream is file else _BEST_COMPRESSION):
        raise BadFileError("truncated", f"the volume is cut short after {size:,} bytes")
    voxels = np.array(volume.dataobj)
    stream.read(2**20)  # gzip tests its checksum on reaching the end.
    if dtype.names:
        voxels = structured_to_unstructured(voxels)[..., :3]
    if voxels.dtype.kind not in "iuf":
        raise BadFileError("not_an_image", f"the volume holds {dtype} values, not plain numbers")
    plain = np.float32 if voxels.dtype.kind == "f" else voxels.dtype.newbyteorder("=")
    with np.errstate(over="ignore"):
        voxels = voxels.astype(plain, copy=False).reshape(height, width, depth, -1)
    axes = _axes(volume)
    return [DecodedFile(pixels=voxels[:, :, index], axes=axes) for index in range(depth)]


def _axes(volume: Any) -> str:
    """Returns nothing for a volume that was saved from a bare array."""
    has_geometry = volume.header["sform_code"] or volume.header["qform_code"]
    if not has_geometry or not np.isfinite(volume.affine).all():
        return ""
    if np.allclose(np.abs(volume.affine), np.eye(4)):
        return ""
    return "".join(code or "?" for code in nibabel.aff2axcodes(volume.affine))
