"""Draws named regions into one label for each pixel. Where they overlap, the smaller wins."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from tfrobust.segmentation.data.formats.decoded_file import DecodedFile, Region, check_size
from tfrobust.segmentation.data.geometry import Size
from tfrobust.segmentation.data.labels.class_list import BACKGROUND

MOST_POINTS = 100_000
IGNORED = None
"""The name of a region whose pixels do not count."""

_LONGEST_OUTLINE = 4_000_000


class BadShapeError(Exception):
    """What is wrong with one shape. Its layout adds the place in the file."""


class Canvas:
    """The regions of one image."""

    def __init__(self, size: Size, max_pixels: int) -> None:
        check_size(*size, max_pixels)
        self.size = size
        self._regions: list[Region] = []

    def add(
        self,
        name: str | None,
        region: np.ndarray,
        top: int = 0,
        left: int = 0,
        *,
        is_object: bool = True,
    ) -> None:
        """Adds a boolean region, whose corner may lie anywhere."""
        region = region[
            max(-top, 0) : max(self.size[0] - top, 0), max(-left, 0) : max(self.size[1] - left, 0)
        ]
        rows, columns = (np.flatnonzero(region.any(axis=axis)) for axis in (1, 0))
        if len(rows):
            part = region[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1].copy()
            top, left = max(top, 0) + rows[0], max(left, 0) + columns[0]
            box = slice(top, top + part.shape[0]), slice(left, left + part.shape[1])
            self._regions.append(Region(name, box, part, is_object))

    def add_polygon(self, name: str | None, points: np.ndarray) -> None:
        """Adds a polygon with its outline, as labelme draws it."""
        self._draw(name, points, ImageDraw.ImageDraw.polygon)

    def add_rings(self, name: str | None, rings: Sequence[np.ndarray]) -> None:
        """Adds the pixels whose centres lie in a polygon with holes, as GDAL draws it."""
        starts = np.concatenate(rings)
        ends = np.concatenate([np.roll(ring, -1, axis=0) for ring in rings])
        (left, top), (right, bottom) = (
            np.ceil(corner - 0.5).clip(0, self.size[::-1]).astype(int).tolist()
            for corner in (starts.min(axis=0), starts.max(axis=0))
        )
        heights = np.sort([starts[:, 1], ends[:, 1]], axis=0)
        first, last = np.ceil(heights - 0.5).clip(top, bottom).astype(int)
        edges = np.repeat(np.arange(len(starts)), last - first)
        rows = np.arange(len(edges)) + (last - np.cumsum(last - first))[edges]
        (x, y), (across, down) = starts[edges].T, (ends - starts)[edges].T
        columns = np.floor(x + (rows + 0.5 - y) * across / down + 0.5).clip(left, right).astype(int)
        crossed = np.zeros((bottom - top, right - left + 1), bool)
        np.logical_xor.at(crossed, (rows - top, columns - left), True)
        self.add(name, np.logical_xor.accumulate(crossed, axis=1)[:, :-1], top, left)

    def add_rectangle(self, name: str | None, corners: np.ndarray) -> None:
        """Adds the upright rectangle around some points."""
        self._draw(name, np.sort(corners, axis=0)[[0, -1]], ImageDraw.ImageDraw.rectangle)

    def add_circle(self, name: str | None, centre: np.ndarray, on_rim: np.ndarray) -> None:
        """Adds a disc."""
        radius = math.dist(centre, on_rim)
        self._draw(name, np.array([centre - radius, centre + radius]), ImageDraw.ImageDraw.ellipse)

    def decoded(self) -> DecodedFile:
        """Returns the labels. Whatever no region covers is the background."""
        values = {BACKGROUND: 0}
        for region in self._regions:
            values.setdefault(BACKGROUND if region.name is None else region.name, len(values))
        ignored = len(values)
        plane = np.zeros(self.size, np.min_scalar_type(ignored))
        regions = sorted(self._regions, key=lambda each: -np.count_nonzero(each.inside))
        for name, box, inside, _ in regions:
            plane[box][inside] = ignored if name is None else values[name]
        return DecodedFile(
            pixels=plane[..., None],
            legend=tuple(values),
            regions=tuple(regions),
            ignored=plane == ignored if any(each.name is None for each in regions) else None,
        )

    def _draw(self, name: str | None, points: np.ndarray, draw: Callable[..., None]) -> None:
        """Draws on no more than the shape's own box, since a scene may have thousands."""
        left, top = np.floor(points.min(axis=0)).clip(0).astype(int).tolist()
        right, bottom = (
            np.minimum(np.ceil(points.max(axis=0)) + 2, self.size[::-1]).astype(int).tolist()
        )
        if right > left and bottom > top:
            box = Image.new("L", (right - left, bottom - top))
            draw(ImageDraw.Draw(box), (points - (left, top)).ravel().tolist(), fill=1, outline=1)
            self.add(name, np.asarray(box) > 0, top, left)


def hidden_pixels(drawn: DecodedFile) -> dict[str, int]:
    """Returns, for each class, how many of its pixels lie under a shape of another class."""
    places: dict[str, list[np.ndarray]] = {}
    plane = drawn.pixels[..., 0]
    for name, box, inside, _ in drawn.regions if len(drawn.legend) > 2 else ():
        if name is not None:
            is_hidden = inside & (plane[box] != drawn.legend.index(name))
            rows, columns = np.nonzero(is_hidden & (plane[box] < len(drawn.legend)))
            flat = (rows + box[0].start) * plane.shape[1] + columns + box[1].start
            places.setdefault(name, []).append(flat)
    counts = {name: len(np.unique(np.concatenate(found))) for name, found in places.items()}
    return {name: count for name, count in counts.items() if count}


def touching_objects(drawn: DecodedFile) -> tuple[int, int]:
    """Returns how many objects were drawn, and how many touch another of their class."""
    objects = [each for each in drawn.regions if each.is_object and each.name is not None]
    touching, plane = 0, drawn.pixels[..., 0]
    for name, (rows, columns), inside, _ in objects if len(objects) > 1 else ():
        value = drawn.legend.index(name or "") if drawn.legend else 255
        # The pixels just below and just right of it, so that each contact counts once.
        below, right = inside.copy(), inside.copy()
        below[:-1] &= ~inside[1:]
        right[:, :-1] &= ~inside[:, 1:]
        lower = plane[rows.start + 1 : rows.stop + 1, columns] == value
        further = plane[rows, columns.start + 1 : columns.stop + 1] == value
        touching += (below[: len(lower)] & lower).any() or (
            right[:, : further.shape[1]] & further
        ).any()
    return len(objects), int(touching)


def as_points(given: Any, fewest: int, size: Size) -> np.ndarray:
    """Returns a flat or a nested list of numbers as rows of x and y, or raises `BadShapeError`."""
    if not isinstance(given, list):
        raise BadShapeError("it has no list of points")
    if len(given) > 2 * MOST_POINTS or (len(given) > MOST_POINTS and isinstance(given[0], list)):
        raise BadShapeError(f"it has more than the limit of {MOST_POINTS:,} points")
    try:
        values = np.array(given, np.float64)
    except (ValueError, TypeError, OverflowError):
        values = np.array([np.nan])
    if not np.isfinite(values).all():
        raise BadShapeError("its coordinates are not all numbers")
    if values.size % 2 or values.shape[1:] not in ((), (2,)):
        raise BadShapeError("its coordinates do not come in pairs")
    points = values.reshape(-1, 2)
    if len(points) < fewest:
        raise BadShapeError(f"it needs {fewest} points, and has {len(points)}")
    if np.abs(points).max() > 4 * max(size):
        raise BadShapeError(f"a coordinate of {np.abs(points).max():g} lies far outside the image")
    if np.abs(np.diff(points, axis=0)).sum() > _LONGEST_OUTLINE:
        raise BadShapeError(f"its outline passes the limit of {_LONGEST_OUTLINE:,} pixels")
    return points


def as_size(height: Any, width: Any) -> Size | None:
    """Returns the size that an annotation gives, or `None` if it gives none."""
    try:
        size = int(height), int(width)
    except (ValueError, TypeError, OverflowError):
        return None
    return size if min(size) > 0 else None
