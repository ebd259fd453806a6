"""Draws the polygons of a vector file on the grid of an image."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any

import numpy as np

from tfrobust.segmentation.data.errors import BadFileError
from tfrobust.segmentation.data.extras import optional
from tfrobust.segmentation.data.formats.decoded_file import DecodedFile
from tfrobust.segmentation.data.geometry import Geometry
from tfrobust.segmentation.data.labels.shapes import IGNORED, Canvas
from tfrobust.segmentation.data.labels.vector_files import Feature, Layer, read_layer
from tfrobust.segmentation.data.pairs import Annotation, Drawing

ONE_CLASS = "foreground"

_DEGREES = "EPSG:4326"


@dataclasses.dataclass(frozen=True)
class VectorFile(Annotation):
    """The polygons of one image.

    Attributes:
        field: The attribute that gives the class. Without one, all polygons are of one class.
        is_shared: Whether the file covers other images too.
    """

    path: str
    image: str
    field: str | None
    is_shared: bool = False
    needs_image: bool = True

    def draw(self, drawing: Drawing) -> DecodedFile:
        assert drawing.image is not None
        canvas, layer = Canvas(drawing.image.size, drawing.max_pixels), read_layer(self.path)
        if not layer.features:
            return canvas.decoded()
        layer, to_pixels = self._placed(layer, drawing.image)
        low, high = _boxes_in_pixels(layer, to_pixels)
        size = np.array(canvas.size[::-1])
        near = np.flatnonzero(((high > 0) & (low < size)).all(axis=1))
        # An image at the edge of a shared layer may well have no polygon.
        reach = np.maximum(high.max(axis=0) - low.min(axis=0), size) * self.is_shared
        if not ((high + reach > 0) & (low - reach < size)).all(axis=1).any():
            raise _misaligned("the polygons lie outside the image")
        if (high.max(axis=0) - low.min(axis=0)).max() < 1:
            raise _misaligned("the polygons cover less than a pixel: are they in degrees?")
        for feature in (layer.features[number] for number in near):
            name = class_of(feature, self.field)
            if name or not layer.is_of_qupath:  # There, a shape with no class frames the others.
                rings = [ring @ to_pixels[:, :2].T + to_pixels[:, 2] for ring in feature.rings]
                canvas.add_rings(IGNORED if name in ("", "Ignore*") else name, rings)
        return canvas.decoded()

    def _placed(self, layer: Layer, image: Geometry) -> tuple[Layer, np.ndarray]:
        """Returns the layer in the image's system, and the matrix from that to pixel corners."""
        if layer.crs and not image.is_on_map:
            raise _misaligned("the polygons are on a map, and the image is not georeferenced")
        if layer.is_of_qupath or not image.is_on_map:
            return layer, np.eye(2, 3)
        to_pixels = np.linalg.inv(image.plane)[:2]
        may_be_degrees = (np.abs(layer.boxes) <= (180, 90)).all()
        crs = layer.crs or (_DEGREES if may_be_degrees else image.crs)
        if crs != image.crs:
            layer = _reprojected(layer, crs, image.crs or self._own_crs())
        return layer, to_pixels

    def _own_crs(self) -> str:
        with optional("rasterio", "Reprojecting polygons").open(self.image) as opened:
            if not opened.crs:
                raise _misaligned("the image does not say in which coordinate system it is")
            return str(opened.crs.to_wkt())


def class_of(feature: Feature, field: str | None) -> str:
    """Returns the name of a polygon's class, or "" if it has none."""
    value: Any = feature.attributes.get(field) if field else ONE_CLASS
    if isinstance(value, dict):  # As QuPath's `classification` is.
        value = value.get("name")
    if isinstance(value, float | np.floating):
        value = None if np.isnan(value) else int(value) if value % 1 == 0 else value
    return "" if value is None else str(value).strip()


@functools.lru_cache(maxsize=2)
def _reprojected(layer: Layer, source: str, target: str) -> Layer:
    warp = optional("rasterio.warp", "Reprojecting polygons")
    rings = [ring for feature in layer.features for ring in feature.rings]
    try:
        moved = np.column_stack(warp.transform(source, target, *np.concatenate(rings).T))
    except Exception as error:  # GDAL's errors have no public base class.
        raise _misaligned(f"the polygons cannot be brought to the image's CRS: {error}") from None
    parts = iter(np.split(moved, np.cumsum(list(map(len, rings)))))
    return Layer([f._replace(rings=[next(parts) for _ in f.rings]) for f in layer.features], target)


def _boxes_in_pixels(layer: Layer, to_pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    centres = layer.boxes.mean(axis=1) @ to_pixels[:, :2].T + to_pixels[:, 2]
    reach = np.ptp(layer.boxes, axis=1) / 2 @ np.abs(to_pixels[:, :2].T)
    return centres - reach, centres + reach


def _misaligned(message: str) -> BadFileError:
    return BadFileError("misaligned", message, "check")
