"""Finds the traces that JPEG, smoothing and interpolation leave in a mask."""

from __future__ import annotations

import dataclasses

import numpy as np

_SOLID_SHARE = 0.25
_NEAR_POLE = 0.1
_LEAST_CONTRAST = 32
_EDGE_REACH = 8
_ON_EDGE_SHARE = 0.9
_MOST_SOLID_LISTED = 1024
_FEWEST_TONES = 24


@dataclasses.dataclass(frozen=True, slots=True)
class Blend:
    """The signs of blending in one mask.

    Attributes:
        distinct: How many labels it has.
        solid: The labels that fill areas, where the others form only lines and specks.
        photographic: Whether its values drift from pixel to pixel, as those of a picture do.
        poles: The two labels between which all others lie along edges, if that is so.
        pole_pixels: The number of pixels that thresholding gives to each of the two.
    """

    distinct: int
    solid: tuple[int, ...]
    photographic: bool = False
    poles: tuple[int, ...] = ()
    pole_pixels: tuple[int, ...] = ()


def measure_blend(
    ranks: np.ndarray, labels: np.ndarray, colours: np.ndarray, pixels: np.ndarray, *, lossy: bool
) -> Blend:
    """Examines a mask, given as the rank of each pixel in `labels`, `colours` and `pixels`."""
    corner = ranks[:-1, :-1]
    flat = (corner == ranks[1:, :-1]) & (corner == ranks[:-1, 1:]) & (corner == ranks[1:, 1:])
    solid = np.bincount(corner[flat], minlength=len(labels)) >= _SOLID_SHARE * pixels
    listed = () if lossy else tuple(labels[solid][:_MOST_SOLID_LISTED].tolist())
    is_patchy = len(labels) >= _FEWEST_TONES and pixels[solid].sum() * 2 < ranks.size
    blend = Blend(len(labels), listed, bool(is_patchy and _drifts(ranks, len(labels))))

    first = int(pixels.argmax())
    gaps = np.abs(colours - colours[first]).max(axis=1)
    if gaps.max() < _LEAST_CONTRAST:
        return blend
    second = int((pixels * (gaps > 0.8 * gaps.max())).argmax() if lossy else gaps.argmax())
    low, high = sorted((first, second))
    position, offset = _project(colours, low, high)
    between = (np.minimum(np.abs(position), np.abs(position - 1)) > _NEAR_POLE) | (offset > 0.2)
    if lossy:
        has_third_class = (solid & between & (pixels >= 32)).any()
    else:
        tail = np.minimum(np.abs(position), np.abs(position - 1)) < 0.02
        outside = (offset > 0.02) | (np.abs(position - 0.5) > 0.5 + _NEAR_POLE)
        has_third_class = not solid.any() or (outside | (solid & ~tail)).any()
        between = between if between.any() else (position != 0) & (position != 1)
    if has_third_class or not _lie_on_edges(ranks, between, position):
        return blend
    upper = int(pixels[position >= 0.5].sum())
    poles = int(labels[low]), int(labels[high])
    return dataclasses.replace(blend, poles=poles, pole_pixels=(int(pixels.sum()) - upper, upper))


def nearer_second_pole(labels: np.ndarray, colours: np.ndarray, blend: Blend) -> np.ndarray:
    """Returns, for each label, whether thresholding gives it to the second pole."""
    low, high = np.searchsorted(labels, blend.poles)
    return _project(colours, int(low), int(high))[0] >= 0.5


def _drifts(ranks: np.ndarray, distinct: int) -> bool:
    """Returns whether neighbours mostly differ by small steps, both up and down."""
    steps = np.diff(ranks, axis=1)
    small = np.abs(steps) <= distinct // 12
    rising, falling = (np.count_nonzero(small & side) for side in (steps > 0, steps < 0))
    return bool(min(rising, falling) * 4 > np.count_nonzero(steps))


def _project(colours: np.ndarray, low: int, high: int) -> tuple[np.ndarray, np.ndarray]:
    """Places each colour along the line from one pole (0) to the other (1), and off it."""
    axis = colours[high] - colours[low]
    relative = colours - colours[low]
    position = (relative * axis).sum(axis=1) / (axis * axis).sum()
    offset = np.abs(relative - position[:, None] * axis).max(axis=1) / np.abs(axis).max()
    return position, offset


def _lie_on_edges(ranks: np.ndarray, between: np.ndarray, position: np.ndarray) -> bool:
    if not between.any():
        return True
    doubtful = between.take(ranks)
    near_low = _grown((position < 0.35).take(ranks))
    near_high = _grown((position > 0.65).take(ranks))
    return bool((near_low & near_high)[doubtful].mean() >= _ON_EDGE_SHARE)


def _grown(area: np.ndarray) -> np.ndarray:
    for _ in range(_EDGE_REACH):
        wider = area.copy()
        wider[1:] |= area[:-1]
        wider[:-1] |= area[1:]
        area = wider.copy()
        area[:, 1:] |= wider[:, :-1]
        area[:, :-1] |= wider[:, 1:]
    return area
