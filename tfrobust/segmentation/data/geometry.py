"""Where the pixels of an image or a volume lie: on a map, in a scanner or on a slide.

The reader returns a `Geometry` with the pixels, and a writer takes it back, so that a prediction
lies where its input does.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

Size = tuple[int, int]
"""A height and a width, in pixels."""

SCANNER = "RAS"
"""The `crs` of a medical volume: x points to the patient's right, y to the front, and z up."""


_MILLIMETRES = {"m": 1e3, "cm": 10.0, "mm": 1.0, "nm": 1e-6}
_MILLIMETRES |= dict.fromkeys(("\N{MICRO SIGN}m", "um", "micron", "\\u00B5m"), 1e-3)
_FILE_ORDER = [1, 2, 0]  # A volume's file has the slices as its third axis, and we as the first.


class Turn(NamedTuple):
    """Swaps and mirrors the axes of a volume. Each side is a code such as `RAS` or `LPS`."""

    stored: str
    wanted: str

    @property
    def back(self) -> Turn:
        """The turn that undoes this one."""
        return Turn(self.wanted, self.stored)

    @property
    def orientation(self) -> np.ndarray:
        """The turn as nibabel writes it, for arrays whose first axis is the slices."""
        from nibabel import orientations

        ends = (orientations.axcodes2ornt(code[2] + code[:2]) for code in self)
        return orientations.ornt_transform(*ends)

    def of_array(self, voxels: np.ndarray) -> np.ndarray:
        """Returns a turned view of slices x height x width, with any further axes."""
        from nibabel import orientations

        return orientations.apply_orientation(voxels, self.orientation)


@dataclasses.dataclass(frozen=True)
class ItkHeader:
    """The extension of a volume that SimpleITK has read."""

    extension: str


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
    header: TiffHeader | NiftiHeader | ItkHeader | None = None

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

    @property
    def millimetres(self) -> tuple[float, ...] | None:
        """The `spacing` in millimetres, if its unit is known."""
        factor = _MILLIMETRES.get(self.unit or "")
        return tuple(factor * step for step in self.spacing) if factor else None

    @property
    def plane(self) -> np.ndarray:
        """The 3x3 matrix from a pixel's corner `(column, row, 1)` to the map, if it is on one."""
        if not self.is_on_map or self.affine is None:
            return np.eye(3)
        return self.affine[np.ix_([0, 1, -1], [-2, -3, -1])] @ [
            [1, 0, -0.5],
            [0, 1, -0.5],
            [0, 0, 1],
        ]

    @property
    def pixel_area(self) -> float:
        """The area of a pixel in the image's units, or 1 if it has none."""
        return (
            abs(float(np.linalg.det(self.plane)))
            if self.is_on_map
            else math.prod(self.spacing[-2:])
        )

    @property
    def is_on_map(self) -> bool:
        """Whether it is georeferenced."""
        header = self.header
        return self.affine is not None and isinstance(header, TiffHeader) and bool(header.geo_tags)

    @property
    def axes(self) -> str:
        """Where the axes of a volume's file point, such as `RAS`, or "" if that is not known."""
        if self.crs != SCANNER or self.affine is None:
            return ""
        import nibabel

        codes = nibabel.aff2axcodes(self.file_affine)
        return "".join(codes) if all(codes) else ""

    @property
    def file_affine(self) -> np.ndarray:
        """A volume's affine as its file has it, with the slices as the third axis."""
        assert self.affine is not None
        return self.affine[:, [*_FILE_ORDER, 3]]

    def turn_to(self, axes: str) -> Turn | None:
        """Returns what makes a volume lie along `axes`, if it is known to lie otherwise."""
        if not axes or self.axes in ("", axes) or np.array_equal(self.file_affine, np.eye(4)):
            return None  # The identity is what a bare array is saved with.
        return Turn(self.axes, axes)

    def turned(self, turn: Turn | None) -> Geometry:
        """Returns the geometry of the turned volume."""
        if turn is None:
            return self
        from nibabel import orientations

        step = orientations.inv_ornt_aff(turn.orientation, self.shape)
        shape = turn.of_array(np.broadcast_to(0, self.shape)).shape
        affine = None if self.affine is None else self.affine @ step
        return dataclasses.replace(self, shape=shape, affine=affine)

    def offset_of(self, other: Geometry) -> float:
        """Returns how many of its own pixels the farthest corner of `other` lies from its own."""
        assert self.affine is not None and other.affine is not None
        ends = np.array(list(itertools.product((0, 1), repeat=len(self.shape))))
        corners = np.column_stack([ends * other.shape - 0.5, np.ones(len(ends))])
        found = (np.linalg.pinv(self.affine) @ other.affine @ corners.T)[:-1].T
        return float(np.abs(found - (ends * self.shape - 0.5)).max())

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


def in_scanner(affine: np.ndarray, *, is_lps: bool = False) -> np.ndarray:
    """Returns the `Geometry.affine` for a file's. DICOM and ITK count x and y the other way."""
    return np.diag([-1, -1, 1, 1] if is_lps else [1] * 4) @ affine[:, [*np.argsort(_FILE_ORDER), 3]]
