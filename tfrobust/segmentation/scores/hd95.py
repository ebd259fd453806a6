"""The 95th percentile of the distance between two outlines or surfaces.

The surface is cut into the small pieces of marching cubes, and each piece counts by its area
(Nikolov et al., 2018). Counting voxels instead would depend on the thickness of the slices.
"""

from __future__ import annotations

import functools
import itertools

import numpy as np
from scipy import ndimage, spatial
from skimage import measure


def hd95(first: np.ndarray, second: np.ndarray, spacing: tuple[float, ...]) -> float:
    """Returns the Hausdorff distance at the 95th percentile. Neither mask may be empty."""
    (box,) = ndimage.find_objects((first | second).view(np.uint8))
    surfaces = [_surface(each[box], spacing) for each in (first, second)]
    distances = []
    for (points, areas), (others, _) in itertools.permutations(surfaces):
        nearest = spatial.KDTree(others).query(points)[0]
        order = np.argsort(nearest)
        place = np.searchsorted(np.cumsum(areas[order]), 0.95 * areas.sum())
        distances.append(float(nearest[order[min(place, len(order) - 1)]]))
    return max(distances)


def _surface(mask: np.ndarray, spacing: tuple[float, ...]) -> tuple[np.ndarray, np.ndarray]:
    """Returns the place and the area of each piece. One lies wherever neighbours differ."""
    padded = np.pad(mask, 1).view(np.uint8)
    codes = np.zeros(np.add(mask.shape, 1), np.uint8)
    for bit, corner in enumerate(itertools.product((slice(-1), slice(1, None)), repeat=mask.ndim)):
        codes |= padded[corner] << bit
    areas = _areas(spacing)
    places = np.nonzero((codes > 0) & (codes < len(areas) - 1))
    return np.column_stack(places) * spacing, areas[codes[places]]


@functools.lru_cache(maxsize=64)
def _areas(spacing: tuple[float, ...]) -> np.ndarray:
    """Returns the area, or in 2D the length, of the piece for each way that the corners can lie."""
    corners = 2 ** len(spacing)
    areas = np.zeros(2**corners)
    for code in range(1, len(areas) - 1):
        cell = (code >> np.arange(corners) & 1).reshape((2,) * len(spacing))
        cell = (cell if cell.sum() * 2 <= corners else 1 - cell).astype(float)
        if cell.ndim == 2:
            steps = (np.diff(line, axis=0) * spacing for line in measure.find_contours(cell, 0.5))
            areas[code] = sum(np.linalg.norm(each, axis=1).sum() for each in steps)
        else:
            points, faces, *_ = measure.marching_cubes(
                cell, 0.5, spacing=spacing, method="lorensen"
            )
            areas[code] = measure.mesh_surface_area(points, faces)
    return areas
