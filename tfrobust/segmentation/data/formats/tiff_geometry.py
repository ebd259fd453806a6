"""Reads the geometry of a TIFF from its GeoTIFF tags, or from its ImageJ or OME metadata."""

from __future__ import annotations

import contextlib
import dataclasses
import math
from typing import Any
from xml.etree import ElementTree

import numpy as np
import tifffile

from tfrobust.segmentation.data.geometry import Geometry, TiffHeader, affine_of_spacing

_PIXEL_SCALE, _TIE_POINTS, _TRANSFORMATION, _GEO_KEYS = 33550, 33922, 34264, 34735
_GEO_TAGS = (_PIXEL_SCALE, _TIE_POINTS, _TRANSFORMATION, _GEO_KEYS, 34736, 34737, 50844)
_MODEL_KEY, _RASTER_KEY, _GEOGRAPHIC_KEY, _PROJECTED_KEY = 1024, 1025, 2048, 3072
_PROJECTED, _PIXEL_IS_POINT, _USER_DEFINED = 1, 2, 32767
_IMAGEJ_CALIBRATION = ("spacing", "unit", "yunit", "zunit", "finterval", "tunit", "fps")
_OME_CALIBRATION = ("PhysicalSize", "TimeIncrement")


def read_geometry(tiff: tifffile.TiffFile, slices: int) -> Geometry:
    """Returns the geometry of a file with that many slices. Damaged metadata gives no affine."""
    first = tiff.pages.first
    size = first.imagelength, first.imagewidth
    flavour, calibration = _calibration(tiff)
    header = TiffHeader(
        geo_tags=tuple(_copy_of(tiff, tag) for tag in first.tags.values() if tag.code in _GEO_TAGS),
        resolution=(first.resolution, first.resolutionunit),
        flavour=flavour,
        calibration=calibration,
    )
    geometry = Geometry(size, header=header)
    if slices > 1:
        geometry = Geometry((slices, *size), stack_axes=_stack_axes(tiff, slices), header=header)
    with contextlib.suppress(ArithmeticError, LookupError, TypeError, ValueError):
        return _on_map(geometry, first.tags) if header.geo_tags else _to_scale(geometry, header)
    return geometry


def _copy_of(tiff: tifffile.TiffFile, tag: tifffile.TiffTag) -> tuple[Any, ...]:
    value = tag.value
    if tag.dtype == tifffile.DATATYPE.ASCII:
        # Text is copied as bytes: it may be in any encoding, and other tags point into it.
        tiff.filehandle.seek(tag.valueoffset)
        value = tiff.filehandle.read(tag.count)
    return tag.code, tag.dtype, tag.count, value, True


def _calibration(tiff: tifffile.TiffFile) -> tuple[str | None, dict[str, Any]]:
    """Returns the flavour of the metadata, and its steps in space and time."""
    if imagej := tiff.imagej_metadata:
        return "imagej", {key: imagej[key] for key in _IMAGEJ_CALIBRATION if key in imagej}
    with contextlib.suppress(ElementTree.ParseError):
        for pixels in ElementTree.fromstring(tiff.ome_metadata or "<a/>").iterfind(".//{*}Pixels"):
            return "ome", {k: v for k, v in pixels.items() if k.startswith(_OME_CALIBRATION)}
    return None, {}


def _stack_axes(tiff: tifffile.TiffFile, slices: int) -> dict[str, int]:
    """Returns the axes outside a page, less the channels, if they account for every slice."""
    series = tiff.series[0]
    outer = zip(series.axes, series.shape[: -len(series.keyframe.shape)], strict=False)
    axes = {name: length for name, length in outer if name != "C"}
    return axes if math.prod(axes.values()) == slices else {}


def _on_map(geometry: Geometry, tags: tifffile.TiffTags) -> Geometry:
    """Adds a GeoTIFF's affine and CRS. One that has only control points gets no affine."""
    directory = np.reshape(tags.valueof(_GEO_KEYS, ()), (-1, 4))[1:].tolist()
    keys = {key: value for key, other_tag, _, value in directory if not other_tag}
    is_projected = _PROJECTED_KEY in keys or keys.get(_MODEL_KEY) == _PROJECTED
    code = keys.get(_PROJECTED_KEY if is_projected else _GEOGRAPHIC_KEY, 0)
    if _TRANSFORMATION in tags:
        matrix = np.reshape(tags.valueof(_TRANSFORMATION), (4, 4))
        plane = matrix[np.ix_([0, 1, 3], [1, 0, 3])]
    else:
        column, row, _, x, y, _ = tags[_TIE_POINTS].value[:6]
        across, down = tags[_PIXEL_SCALE].value[:2]
        plane = np.array([[0, across, x - column * across], [-down, 0, y + row * down], [0, 0, 1]])
    if keys.get(_RASTER_KEY) != _PIXEL_IS_POINT:  # The tags count from a pixel's corner.
        plane = plane @ [[1, 0, 0.5], [0, 1, 0.5], [0, 0, 1]]
    if geometry.is_stack:  # z is the number of the slice.
        plane = np.insert(np.insert(plane, 0, 0, axis=1), 2, [1, 0, 0, 0], axis=0)
    crs = f"EPSG:{code}" if 0 < code < _USER_DEFINED else None
    return dataclasses.replace(geometry, affine=plane, crs=crs)


def _to_scale(geometry: Geometry, header: TiffHeader) -> Geometry:
    """Adds a microscope's pixel size. A resolution alone is for printers, and gives none."""
    known = header.calibration
    if "PhysicalSizeX" in known:
        unit = known.get("PhysicalSizeXUnit", "\N{MICRO SIGN}m")
        steps = [known.get("PhysicalSizeZ", 1), known["PhysicalSizeY"], known["PhysicalSizeX"]]
    elif "unit" in known and header.resolution:
        unit, (across, down) = str(known["unit"]), header.resolution[0]
        steps = [known.get("spacing", 1), 1 / down, 1 / across]
    else:
        return geometry
    affine = affine_of_spacing(*map(float, steps[-len(geometry.shape) :]))
    return dataclasses.replace(geometry, affine=affine, unit=unit)
