"""Cuts one window from an image and its mask, and changes both alike.

Many threads do this at once, and each array operation hands Python's lock from one to another.
So the geometry is worked out in plain numbers, and the pixels are touched by a few calls to OpenCV.
Each is given its output, since it would take the lock once more to make one.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable

import cv2
import numpy as np

from tfrobust.faults import UsageError
from tfrobust.segmentation.data.geometry import Size

Point = tuple[float, float]
Wanted = Callable[[np.ndarray], np.ndarray] | None
"""Says which pixels of a target a window should show, if any."""

_MOST_PIXELS_SEARCHED = 2**20
_BANDS_AT_ONCE = 4


@dataclasses.dataclass(frozen=True, kw_only=True)
class Augmentation:
    """The random changes of a training sample. The defaults change nothing.

    Attributes:
        flip_horizontal: Whether half of the samples are mirrored left to right.
        flip_vertical: Whether half are mirrored top to bottom.
        rotation: The greatest turn either way, in degrees.
        scale: The least and the greatest magnification.
        colour: The greatest change of contrast, as a share; brightness and tint follow it.
    """

    flip_horizontal: bool = False
    flip_vertical: bool = False
    rotation: float = 0.0
    scale: tuple[float, float] = (1.0, 1.0)
    colour: float = 0.0

    def __post_init__(self) -> None:
        if not 0 < self.scale[0] <= self.scale[1]:
            raise UsageError(f"scale is {self.scale}. Give two numbers above 0, the lesser first.")


def cut_window(
    image: np.ndarray,
    mask: np.ndarray,
    *,
    size: Size,
    augmentation: Augmentation,
    random: np.random.Generator,
    is_wanted: Wanted = None,
) -> tuple[np.ndarray, np.ndarray]:
    """Returns a random window of `size`, which holds a pixel that `is_wanted` if the mask does.

    Only the pixels under the window are touched. Where it reaches past the edge, both arrays are
    mirrored, so that no label is made up. Bytes stay bytes, and other pixels may become float32.
    """
    least, greatest = augmentation.scale
    zoom = math.exp(random.uniform(math.log(least), math.log(greatest)))
    angle = math.radians(random.uniform(-augmentation.rotation, augmentation.rotation))
    centre = _centre(mask, (size[0] / zoom, size[1] / zoom), is_wanted, random)
    may_flip = augmentation.flip_vertical, augmentation.flip_horizontal
    down, across = (-1 if may and random.random() < 0.5 else 1 for may in may_flip)
    if zoom == 1 and angle == 0:
        top, left = (round(middle - side / 2) for middle, side in zip(centre, size, strict=True))
        centre = top + size[0] / 2, left + size[1] / 2
        inside = slice(max(top, 0), top + size[0]), slice(max(left, 0), left + size[1])
        is_whole = min(top, left) >= 0 and mask[inside].shape[:2] == size
        if is_whole and down == across == 1 and not augmentation.colour:
            return image[inside], mask[inside]

    cosine, sine = math.cos(angle) / zoom, math.sin(angle) / zoom
    rows, to_row = _axis(mask.shape[0], centre[0], size, (cosine * down, -sine * across))
    columns, to_column = _axis(mask.shape[1], centre[1], size, (sine * down, cosine * across))
    matrix = np.array([to_column, to_row])

    def warp(array: np.ndarray, method: int) -> np.ndarray:
        flags = method | cv2.WARP_INVERSE_MAP
        output = np.empty((*size, *array.shape[2:]), array.dtype)
        return cv2.warpAffine(array, matrix, size[::-1], output, flags, cv2.BORDER_REFLECT)

    pixels = image[rows, columns].astype("uint8" if image.dtype == "uint8" else "f", copy=False)
    starts = range(0, image.shape[2], _BANDS_AT_ONCE)
    groups = [warp(pixels[..., n : n + _BANDS_AT_ONCE], cv2.INTER_LINEAR) for n in starts]
    if augmentation.colour:
        groups = recoloured(groups, augmentation.colour, random)
    window = groups[0] if len(groups) == 1 else np.dstack(groups)
    return window, warp(mask[rows, columns], cv2.INTER_NEAREST)


def _centre(
    mask: np.ndarray, covered: Point, is_wanted: Wanted, random: np.random.Generator
) -> Point:
    """Draws a point, and moves it until the window fits. Edges are so seen as often as the rest."""
    point = [random.uniform(0, length) for length in mask.shape[:2]]
    if is_wanted is not None:
        coarse = math.ceil(math.sqrt(mask.size / _MOST_PIXELS_SEARCHED))
        for step in dict.fromkeys((coarse, 1)):
            found = is_wanted(mask[::step, ::step])
            if len(places := np.flatnonzero(found)):
                pixel = divmod(int(places[random.integers(len(places))]), found.shape[1])
                shifts = [random.uniform(-0.3, 0.3) * side for side in covered]
                point = [n * step + 0.5 + shift for n, shift in zip(pixel, shifts, strict=True)]
                break
    axes = zip(point, covered, mask.shape[:2], strict=True)
    row, column = (sorted((side / 2, at, length - side / 2))[1] for at, side, length in axes)
    return row, column


def _axis(length: int, centre: float, size: Size, steps: Point) -> tuple[slice, list[float]]:
    """Returns what a window needs of one axis of the image, and the map from (x, y, 1) into that.

    `steps` is how far along the axis a row of the window goes, and how far a column.
    """
    by_row, by_column = steps
    reach = (abs(by_row) * size[0] + abs(by_column) * size[1]) / 2 + 1
    start, stop = math.floor(centre - reach), math.ceil(centre + reach)
    # What lies past an edge is the mirror image of what lies before it, so that is needed too.
    start, stop = max(min(start, 2 * length - stop), 0), max(stop, -start)
    first = centre - (by_row * (size[0] - 1) + by_column * (size[1] - 1)) / 2
    return slice(start, stop), [by_column, by_row, first - 0.5 - start]


def recoloured(
    groups: list[np.ndarray], strength: float, random: np.random.Generator
) -> list[np.ndarray]:
    """Measures changes against the window's own spread, which suits any range of values."""
    contrast, brightness = 1 + strength * random.uniform(-1, 1), random.uniform(-2, 2)
    changed = []
    for bands in groups:
        mean, spread = cv2.meanStdDev(bands[::4, ::4], *np.empty((2, bands.shape[2], 1)))
        tint = [[brightness + random.uniform(-0.3, 0.3)] for _ in mean]
        shift = mean * (1 - contrast) + strength * spread * tint
        matrix = np.hstack([np.eye(len(mean)) * contrast, shift])
        changed.append(cv2.transform(bands, matrix, np.empty_like(bands)))
    return changed
