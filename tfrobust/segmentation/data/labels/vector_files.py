"""Reads the polygons of GeoJSON files, GeoPackages and shapefiles, with their attributes."""

from __future__ import annotations

import dataclasses
import functools
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from tfrobust.segmentation.data.errors import bad_annotation
from tfrobust.segmentation.data.extras import optional
from tfrobust.segmentation.data.files import file_stamp, parse_json, read_bytes

_QUPATH_KEYS = {"objectType", "object_type", "isLocked"}


class Feature(NamedTuple):
    """One object: its outer rings and its holes as rows of x and y, and its attributes."""

    rings: list[np.ndarray]
    attributes: Mapping[str, Any]


@dataclasses.dataclass(frozen=True, eq=False)
class Layer:
    """The polygons of a file. `crs` is the one that it declares, if any."""

    features: list[Feature]
    crs: str | None = None

    @property
    def is_of_qupath(self) -> bool:
        """Whether QuPath wrote it, in pixels."""
        return any(_QUPATH_KEYS & each.attributes.keys() for each in self.features[:1])

    @functools.cached_property
    def boxes(self) -> np.ndarray:
        """The least and the greatest x and y of each feature."""
        points = (np.concatenate(each.rings) for each in self.features)
        return np.reshape([(each.min(axis=0), each.max(axis=0)) for each in points], (-1, 2, 2))


def read_layer(path: str) -> Layer:
    """Returns the polygons of a file. Points and lines cover no pixels, and are passed over.

    Raises:
        BadFileError: The file is damaged.
        UsageError: Its format needs an extra that is absent.
    """
    return _read(path, file_stamp(path))


@functools.lru_cache(maxsize=2)
def _read(path: str, _stamp: object) -> Layer:
    return _read_geojson(path) if path.lower().endswith("json") else _read_with_gdal(path)


def _read_geojson(path: str) -> Layer:
    document = parse_json(read_bytes(path))
    try:
        listed = document if isinstance(document, list) else document.get("features", [document])
        rows = [(each.get("geometry", each), each.get("properties") or {}) for each in listed]
        declared = {} if isinstance(document, list) else document.get("crs") or {}
        crs = declared.get("properties", {}).get("name")
    except (AttributeError, TypeError):
        raise bad_annotation("the file is not a list of GeoJSON features") from None
    if crs and (code := re.search(r"EPSG:.*?(\d+)$", str(crs))):
        crs = f"EPSG:{code[1]}"
    return Layer(_features(rows), crs and str(crs))


def _read_with_gdal(path: str) -> Layer:
    purpose = "Reading GeoPackages and shapefiles"
    pyogrio, shapely = optional("pyogrio", purpose), optional("shapely", purpose)
    rows, systems = [], set()
    try:
        for name in (name for name, kind in pyogrio.list_layers(path) if kind):
            meta, _, shapes, columns = pyogrio.raw.read(path, layer=name, force_2d=True)
            systems.add(meta["crs"])
            for shape, *values in zip(shapely.from_wkb(shapes), *columns, strict=True):
                attributes = {"layer": name, **dict(zip(meta["fields"], values, strict=True))}
                rows.append((None if shape is None else shape.__geo_interface__, attributes))
    except (RuntimeError, shapely.errors.ShapelyError) as error:
        raise bad_annotation(f"the file cannot be read: {error}") from None
    if len(systems) > 1:
        raise bad_annotation("its layers have different coordinate systems")
    return Layer(_features(rows), next(iter(systems), None))


def _features(rows: list[tuple[Any, Any]]) -> list[Feature]:
    features = []
    for number, (shape, attributes) in enumerate(rows, 1):
        try:
            rings = [np.array(ring, np.float64)[:, :2] for ring in _rings(shape) if len(ring) > 2]
            if not all(np.isfinite(ring).all() and ring.shape[1] == 2 for ring in rings):
                raise ValueError
            if rings:
                features.append(Feature(rings, dict(attributes)))
        except (LookupError, TypeError, ValueError, OverflowError):
            raise bad_annotation(f"feature {number} is not a polygon of numbers") from None
    return features


def _rings(shape: Any) -> Iterator[Any]:
    kind = shape and shape["type"]
    if kind == "Polygon":
        yield from shape["coordinates"]
    elif kind == "MultiPolygon":
        yield from (ring for polygon in shape["coordinates"] for ring in polygon)
    elif kind == "GeometryCollection":
        yield from (ring for each in shape["geometries"] for ring in _rings(each))
