"""Where the pixels of an image or a volume lie: on a map, in a scanner or on a slide.

The reader returns a `Geometry` with the pixels, and a writer takes it back, so that a prediction
lies where its input does.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

Size = tuple[int, int]
"""A height and a width, in pixels."""

SCANNER = "RAS"
"""The `crs` of a medical volume: x points to the patient's right, y to the front, and z up."""


@dataclasses.dataclass(frozen=True)
class TiffHeader:
    """The parts of a TIFF's header that its prediction repeats.

    Attributes:
        geo_tags: The GeoTIFF tags, in the form of tifffile's `extratags`.
        resolution: The pixels for each unit along x and y, and TIFF's code of that unit.
        flavour: `imagej` or `ome`, if the file has such metadata.
        calibration: The entries of that metadata which give the steps in space and time.
    """

    geo_tags: tuple[tuple[Any, ...], ...] = ()
    resolution: tuple[tuple[float, float], int] | None = None
    flavour: str | None = None
    calibration: Mapping[str, Any] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True)
class NiftiHeader:
    """nibabel's header of a volume, and whether the file was compressed."""

    fields: Any
    is_compressed: bool


@dataclasses.dataclass(frozen=True, eq=False)
class Geometry:
    """The grid of an image or a volume, and its place in the world.

    Attributes:
        shape: `(height, width)`, or `(slices, height, width)`. A slice has that of its whole stack.
        affine: Takes `(row, column, 1)` to the `(x, y, 1)` of that pixel's centre, or
            `(slice, row, column, 1)` to `(x, y, z, 1)`. It is `None` if the file gives no scale.
        crs: The system of those coordinates: a code such as `EPSG:32633`, or `SCANNER`. It is
            `None` if the file gives only a pixel size, or defines a map projection of its own.
        unit: The unit of those coordinates, such as `mm`. That of a map follows from its CRS.
        stack_axes: The axes that the slices run through, slowest first, if the file names them.
            A hyperstack of 2 times and 3 depths has `{"T": 2, "Z": 3}`, and 6 slices.
        header: The same facts as the file stores them, which a writer copies without rounding.
    """

    shape: tuple[int, ...]
    affine: np.ndarray | None = None
    crs: str | None = None
    unit: str | None = None
    stack_axes: Mapping[str, int] = dataclasses.field(default_factory=dict)
    header: TiffHeader | NiftiHeader | None = None

    @property
    def size(self) -> Size:
        """The height and the width."""
        return self.shape[-2], self.shape[-1]

    @property
    def is_stack(self) -> bool:
        """Whether it has an axis of slices."""
        return len(self.shape) == 3

    @property
    def stored_shape(self) -> tuple[int, ...]:
        """The shape, with the axes of a hyperstack in place of its one axis of slices."""
        return (*self.stack_axes.values(), *self.size) if self.stack_axes else self.shape

    @property
    def spacing(self) -> tuple[float, ...]:
        """The distance between pixels along each axis of `shape`, or 1 if it is not known."""
        if self.affine is None:
            return (1.0,) * len(self.shape)
        return tuple(np.linalg.norm(self.affine[:-1, :-1], axis=0).tolist())

    def regridded(self, size: Size, to_old: np.ndarray) -> Geometry:
        """Returns the geometry of the same slices after they are turned, cropped or resized.

        Args:
            size: Their new height and width.
            to_old: The 3x3 matrix that takes a new `(row, column, 1)` to the old one.
        """
        step = np.eye(len(self.shape) + 1)
        step[-3:, -3:] = to_old
        affine = None if self.affine is None else self.affine @ step
        return dataclasses.replace(self, shape=(*self.shape[:-2], *size), affine=affine)

    def resized(self, size: Size) -> Geometry:
        """Returns the geometry of the same area at another height and width."""
        if size == self.size:
            return self
        down, across = np.divide(self.size, size)
        to_old = [[down, 0, (down - 1) / 2], [0, across, (across - 1) / 2], [0, 0, 1]]
        return self.regridded(size, np.array(to_old))


def affine_of_spacing(*spacing: float) -> np.ndarray | None:
    """Returns the affine of an upright grid at the origin, or `None` if a step is not positive."""
    if not all(0 < step < np.inf for step in spacing):
        return None
    affine = np.eye(len(spacing) + 1)
    affine[:-1, :-1] = np.diag(spacing)[::-1]  # x runs along the last axis.
    return affine
