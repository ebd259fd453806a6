"""Draws named regions into one label for each pixel. Where they overlap, the smaller wins."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from tfrobust.segmentation.data.formats.decoded_file import DecodedFile, check_size
from tfrobust.segmentation.data.images.resizing import Size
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
        self._regions: list[tuple[int, str | None, tuple[slice, slice], np.ndarray]] = []

    def add(self, name: str | None, region: np.ndarray, top: int = 0, left: int = 0) -> None:
        """Adds a boolean region, whose corner may lie anywhere."""
        region = region[
            max(-top, 0) : max(self.size[0] - top, 0), max(-left, 0) : max(self.size[1] - left, 0)
        ]
        rows, columns = (np.flatnonzero(region.any(axis=axis)) for axis in (1, 0))
        if len(rows):
            part = region[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1].copy()
            top, left = max(top, 0) + rows[0], max(left, 0) + columns[0]
            box = slice(top, top + part.shape[0]), slice(left, left + part.shape[1])
            self._regions.append((int(np.count_nonzero(part)), name, box, part))

    def add_polygon(self, name: str | None, points: np.ndarray) -> None:
        """Adds a polygon with its outline, as labelme draws it."""
        self._draw(name, points, ImageDraw.ImageDraw.polygon)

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
        for _, name, _, _ in self._regions:
            values.setdefault(BACKGROUND if name is None else name, len(values))
        ignored = len(values)
        plane = np.zeros(self.size, np.min_scalar_type(ignored))
        overlap = 0
        for _, name, box, part in sorted(self._regions, key=lambda each: -each[0]):
            value = ignored if name is None else values[name]
            below = plane[box][part]
            overlap += int(np.count_nonzero((below != 0) & (below != value)))
            plane[box][part] = value
        has_ignored = any(name is None for _, name, _, _ in self._regions)
        return DecodedFile(
            pixels=plane[..., None],
            legend=tuple(values),
            overlap=overlap,
            ignored=plane == ignored if has_ignored else None,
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
