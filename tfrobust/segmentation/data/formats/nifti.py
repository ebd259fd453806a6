"""NIfTI volumes, through nibabel. A page is a slice along the third axis of the array."""

from __future__ import annotations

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
from tfrobust.segmentation.data.formats.stacks import Stack
from tfrobust.segmentation.data.geometry import SCANNER, Geometry, NiftiHeader, in_scanner

_BEST_COMPRESSION = 1032  # gzip cannot shrink anything by more than this factor.
_UNITS = {1: "m", 3: "\N{MICRO SIGN}m"}

logging.getLogger("nibabel.global").setLevel(logging.CRITICAL)  # It logs each header repair.


def _open(file: BinaryIO) -> Any:
    """Returns nibabel's image, whose voxels are still unread."""
    is_compressed = file.read(2) == GZIP
    file.seek(0)
    stream: Any = gzip.GzipFile(fileobj=file, mode="rb") if is_compressed else file
    kind = nibabel.Nifti2Image if stream.read(8)[4:7] == b"n+2" else nibabel.Nifti1Image
    stream.seek(0)
    return kind.from_stream(stream)


def unpack(file: BinaryIO, max_pixels: int) -> Stack:
    """Decodes the volume, in the units that the header gives. A fourth axis holds the bands."""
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
    voxels = np.asarray(volume.dataobj).copy(order="K")  # It may be a map of the file.
    stream.read(2**20)  # gzip tests its checksum on reaching the end.
    if dtype.names:
        voxels = structured_to_unstructured(voxels)[..., :3]
    if voxels.dtype.kind not in "iuf":
        raise BadFileError("not_an_image", f"the volume holds {dtype} values, not plain numbers")
    plain = np.float32 if voxels.dtype.kind == "f" else voxels.dtype.newbyteorder("=")
    with np.errstate(over="ignore"):
        voxels = voxels.astype(plain, copy=False).reshape(height, width, depth, -1)
    geometry = _geometry(volume, (depth, height, width), is_compressed=stream is not file)
    return Stack(DecodedFile(pixels=np.moveaxis(voxels, 2, 0), geometry=geometry))


def _geometry(volume: Any, shape: tuple[int, ...], *, is_compressed: bool) -> Geometry:
    fields, header = volume.header, NiftiHeader(volume.header, is_compressed)
    if not np.isfinite(volume.affine).all():
        return Geometry(shape, header=header)
    return Geometry(
        shape,
        affine=in_scanner(volume.affine),
        crs=SCANNER if fields["sform_code"] or fields["qform_code"] else None,
        unit=_UNITS.get(int(fields["xyzt_units"]) & 7, "mm"),
        header=header,
    )
