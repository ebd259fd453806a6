"""Writes the regions of a prediction as GeoJSON, on the image's map or in its pixels."""

from __future__ import annotations

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from tfrobust.core.storage import atomic_path
from tfrobust.segmentation.data.extras import optional
from tfrobust.segmentation.predict.writers.predicted import Predicted
from tfrobust.segmentation.tasks import Labels, Task

_ROWS_AT_ONCE = 1024
_LEAST_WALL = 3  # A corner between two edges of this length is meant, and is no step of a slope.
# No pixel's centre lies within the first of an outline. The second costs a broad region under 1%.
_EXACT, _BROAD, _BROAD_WIDTH = 0.35, 0.75, 15


def require_libraries() -> tuple[Any, Any]:
    """Returns rasterio's features and shapely, or raises `UsageError`."""
    return optional("rasterio.features", "--polygons"), optional("shapely", "--polygons")


def write(predicted: Predicted) -> Path:
    """Writes `NAME.geojson`, with a valid polygon for each region or object."""
    geometry, (_, shapely) = predicted.geometry, require_libraries()
    plane, pixel_area, head = geometry.plane, geometry.pixel_area, {"type": "FeatureCollection"}
    with (
        atomic_path(path := Path(f"{predicted.stem}.geojson")) as scratch,
        scratch.open("w") as file,
    ):
        file.write(json.dumps(head | _crs_member(predicted))[:-1] + ', "features": [')
        separator = "\n"
        for place, labels in predicted.slices():
            for rings, properties in _regions(labels, predicted.task):
                outer, *holes = rings
                area = shapely.Polygon(outer, holes).area * pixel_area
                shape = shapely.transform(
                    _outline(rings), lambda xy: xy @ plane[:2, :2].T + plane[:2, 2]
                )
                described = json.dumps({**properties, "area": area, **place})
                file.write(f'{separator}{{"type": "Feature", "properties": {described}, ')
                file.write(f'"geometry": {shapely.to_geojson(shape)}}}')
                separator = ",\n"
        file.write("\n]}\n")
    return path


def _crs_member(predicted: Predicted) -> dict[str, Any]:
    name = predicted.geometry.crs
    if not predicted.geometry.is_on_map:
        return {}
    if name is None:
        with optional("rasterio", "--polygons").open(predicted.image) as opened:
            name = opened.crs and opened.crs.to_wkt()
    else:
        name = f"urn:ogc:def:crs:{name.replace(':', '::')}"
    return {"crs": {"type": "name", "properties": {"name": name}}} if name else {}


def _regions(labels: Labels, task: Task) -> Iterator[tuple[list[np.ndarray], dict[str, Any]]]:
    """Yields the rings of each region along its pixels' edges, and its properties."""
    from scipy import ndimage

    features, names = require_libraries()[0], task.scheme.names
    if task.scheme.task != "objects" or labels.detail is None:
        for index in task.foreground:
            area = np.ascontiguousarray(task.area_of(labels, index))
            for shape, _ in features.shapes(area.view(np.uint8), area) if area.any() else ():
                yield list(map(np.array, shape["coordinates"])), {"class": names[index]}
        return
    boxes = [
        (box[0].start, box[0].stop) if box else (-1, 0)
        for box in ndimage.find_objects(labels.detail)
    ]
    tops, bottoms = np.array([(-1, 0), *boxes]).T
    for top in range(0, len(labels.detail), _ROWS_AT_ONCE):  # The library copies what it is given.
        if (begins_here := (tops >= top) & (tops < top + _ROWS_AT_ONCE)).any():
            band = labels.at(slice(top, bottoms[begins_here].max()))
            numbers, classes = np.ascontiguousarray(band.detail), np.zeros(len(tops), int)
            classes[numbers] = band.classes
            for shape, value in features.shapes(numbers, begins_here[numbers]):
                rings = [np.add(ring, (0, top)) for ring in shape["coordinates"]]
                yield rings, {"object": int(value), "class": names[classes[int(value)]]}


def _outline(rings: list[np.ndarray]) -> Any:
    """Returns a simpler polygon that holds nearly the same pixels."""
    shapely = require_libraries()[1]
    outer, *holes = map(_without_steps, rings)
    polygon = shapely.Polygon(outer, holes)
    polygon = polygon.simplify(_BROAD if polygon.area > _BROAD_WIDTH * polygon.length else _EXACT)
    return polygon if polygon.is_valid else polygon.buffer(0)


def _without_steps(ring: np.ndarray) -> np.ndarray:
    """Cuts off each corner of a staircase, from the middle of one pixel's edge to the next."""
    corners, edges = ring[:-1], np.diff(ring, axis=0)
    is_wall = np.abs(edges).sum(axis=1) >= _LEAST_WALL
    cut = 0.5 * ~(is_wall & np.roll(is_wall, 1))[:, None]
    before, after = (
        corners - cut * np.sign(np.roll(edges, 1, axis=0)),
        corners + cut * np.sign(edges),
    )
    return np.stack([before, after], axis=1).reshape(-1, 2)
