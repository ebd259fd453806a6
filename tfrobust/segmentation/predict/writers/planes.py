"""Writes a plane of integers in the kind of file that suits its image, with its geometry."""

from __future__ import annotations

import gzip
from pathlib import Path
from typing import Any

import numpy as np

from tfrobust.core.storage import atomic_path, write_bytes
from tfrobust.segmentation.data.geometry import Geometry, ItkHeader, NiftiHeader, TiffHeader

_NODATA_TAG = 42113


def write_plane(
    stem: Path,
    pixels: np.ndarray,
    geometry: Geometry,
    *,
    palette: np.ndarray | None = None,
    nodata: int | None = None,
    as_tiff: bool = False,
) -> Path:
    """Writes a file whole or not at all, and returns its path.

    A medical volume gets one of its own format, and a DICOM series NIfTI. Any other stack, a
    GeoTIFF, and values that PNG cannot hold get a TIFF file. The rest get a PNG file.
    """
    header = geometry.header
    if isinstance(header, ItkHeader):
        from tfrobust.segmentation.data.formats import itk

        with atomic_path(path := Path(f"{stem}{header.extension}")) as scratch:
            itk.write(scratch, pixels, geometry, header.extension)
        return path
    if is_medical(geometry):
        return _write_nifti(stem, pixels, geometry)
    tags = list(header.geo_tags) if isinstance(header, TiffHeader) else []
    as_tiff |= bool(tags) or geometry.is_stack or pixels.dtype.kind == "i"
    with atomic_path(path := Path(f"{stem}.tif" if as_tiff else f"{stem}.png")) as scratch:
        if as_tiff:
            tags += [(_NODATA_TAG, "s", 0, str(nodata), True)] * bool(tags and nodata is not None)
            _write_tiff(scratch, pixels, geometry, None if geometry.is_stack else palette, tags)
        else:
            from PIL import Image

            image = Image.fromarray(pixels)
            if palette is not None:
                image.putpalette(palette.tobytes())
            image.save(scratch, "PNG", compress_level=3)
    return path


def is_medical(geometry: Geometry) -> bool:
    """Returns whether the output is a medical volume, which holds values and no colours."""
    return isinstance(geometry.header, NiftiHeader) or bool(geometry.axes)


def _write_nifti(stem: Path, pixels: np.ndarray, geometry: Geometry) -> Path:
    import nibabel

    voxels, header = np.moveaxis(pixels, 0, -1), geometry.header
    if isinstance(header, NiftiHeader):
        fields, is_compressed = header.fields.copy(), header.is_compressed
        fields.set_data_dtype(voxels.dtype)
        fields.set_intent("none")
        fields["cal_min"] = fields["cal_max"] = 0
        fields.extensions.clear()
        is_second = isinstance(fields, nibabel.Nifti2Header)
        kind = nibabel.Nifti2Image if is_second else nibabel.Nifti1Image
        volume = kind(voxels.reshape(fields.get_data_shape()[:3]), None, fields)
    else:
        volume, is_compressed = nibabel.Nifti1Image(voxels, geometry.file_affine), True
        volume.header.set_xyzt_units("mm")
    path, content = Path(f"{stem}.nii{'.gz' * is_compressed}"), volume.to_bytes()
    write_bytes(path, gzip.compress(content, 3, mtime=0) if is_compressed else content)
    return path


def _write_tiff(
    path: Path, pixels: np.ndarray, geometry: Geometry, palette: np.ndarray | None, tags: list[Any]
) -> None:
    import tifffile

    bands, header = pixels.shape[len(geometry.shape) :], geometry.header
    options: dict[str, Any] = {"photometric": "rgb" if bands else "minisblack", "metadata": None}
    if palette is not None:
        options.update(photometric="palette", colormap=palette.T.astype(np.uint16) * 257)
    axes = "".join(geometry.stack_axes) or "Z" * geometry.is_stack
    if isinstance(header, TiffHeader) and (geometry.is_stack or header.flavour):
        if header.resolution:
            options.update(resolution=header.resolution[0], resolutionunit=header.resolution[1])
        axes = axes if set(axes) <= set("TZ") or len(axes) > 1 else "Z"
        options["metadata"] = {"axes": f"{axes}YX{'S' * len(bands)}"}
        fits_imagej = axes in "TZ" and pixels.dtype in (np.uint8, np.uint16)
        if header.flavour == "ome" or (header.flavour and fits_imagej):
            options[header.flavour] = True
            options["metadata"] |= header.calibration
    shaped = pixels.reshape(*geometry.stored_shape, *bands)
    tifffile.imwrite(path, shaped, compression="zlib", extratags=tags, **options)
