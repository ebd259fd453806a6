"""NRRD and MetaImage volumes, through SimpleITK. Their axes are taken in the order of NIfTI's."""

from __future__ import annotations

import math
import re
from pathlib import Path
from typing import BinaryIO

import numpy as np
import SimpleITK

from tfrobust.segmentation.data.errors import BadFileError
from tfrobust.segmentation.data.formats.decoded_file import DecodedFile, check_size
from tfrobust.segmentation.data.formats.stacks import Stack
from tfrobust.segmentation.data.geometry import SCANNER, Geometry, ItkHeader, in_scanner

SimpleITK.ProcessObject.SetGlobalWarningDisplay(False)


def unpack(file: BinaryIO, max_pixels: int) -> Stack:
    """Decodes the volume. A header such as `.mhd` names the file that holds the voxels."""
    if not hasattr(file, "name"):
        raise BadFileError("not_an_image", "a volume is read only from a file of its own")
    is_nrrd = file.read(4) == b"NRRD"
    reader = SimpleITK.ImageFileReader()
    reader.SetImageIO("NrrdImageIO" if is_nrrd else "MetaImageIO")
    reader.SetFileName(file.name)
    try:
        reader.ReadImageInformation()
        sizes: list[int] = [*reader.GetSize(), 1]
        height, width, depth, *more = sizes
        bands = math.prod(more) * reader.GetNumberOfComponents()
        check_size(height, width, max_pixels, bands=depth * bands)
        image = reader.Execute()
    except RuntimeError as error:
        reason = re.sub(r".*(\(0x\w+\):|ERROR:)", "", " ".join(str(error).split()))
        raise BadFileError(
            "corrupt", f"the volume cannot be read: {reason.strip()[:200]}"
        ) from None
    voxels = SimpleITK.GetArrayFromImage(image).reshape(math.prod(more), depth, width, height, -1)
    voxels = voxels.transpose(1, 3, 2, 0, 4).reshape(depth, height, width, bands)
    voxels = voxels.astype(np.float32 if voxels.dtype.kind == "f" else voxels.dtype, copy=False)
    rank = image.GetDimension()
    known, affine = min(rank, 3), np.eye(4)
    steps = np.reshape(image.GetDirection(), (rank, rank)) * image.GetSpacing()
    affine[:known, :known], affine[:known, 3] = steps[:3, :3], image.GetOrigin()[:3]
    header = ItkHeader(".nrrd" if is_nrrd else ".mha")
    geometry = Geometry(
        voxels.shape[:3], in_scanner(affine, is_lps=True), SCANNER, "mm", {}, header
    )
    return Stack(DecodedFile(pixels=voxels, geometry=geometry))


def write(path: Path, voxels: np.ndarray, geometry: Geometry, extension: str) -> None:
    """Writes slices x height x width, in the place that `geometry` gives."""
    affine = np.diag([-1, -1, 1, 1]) @ geometry.file_affine
    spacing = np.linalg.norm(affine[:3, :3], axis=0)
    image = SimpleITK.GetImageFromArray(voxels.swapaxes(1, 2))
    image.SetSpacing(spacing.tolist())
    image.SetDirection((affine[:3, :3] / spacing).ravel().tolist())
    image.SetOrigin(affine[:3, 3].tolist())
    named = path.with_name(path.name + extension)  # The library chooses the format by the name.
    SimpleITK.WriteImage(image, str(named), useCompression=True)
    named.replace(path)
